name: double
torch: float64
aliases: [float64, fp64, f64]
