description: The sparse linear layers, beside the dense ones
op: sparse_linear
parts:
  - {device: cpu, dtype: float, variant: block, shape.rows: [1, 16, 256, 2048], threads: [1, 2]}
  - {device: cuda, dtype: half, shape: [large, models]}
