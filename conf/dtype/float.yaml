name: float
torch: float32
aliases: [float32, fp32, f32, single]
