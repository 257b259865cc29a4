name: half
torch: float16
aliases: [float16, fp16, f16]
