description: The sparse linear layers, beside the dense ones
op: sparse_linear
parts:
  - {device: cpu, dtype: float, variant: block, shape.rows: [1, 16, 256, 2048], threads: [1, 2]}
  - device: cpu
    dtype: bfloat16
    variant: [semi, int8, int4]
    threads: 2
    shape.in_features: 4096
    shape.out_features: 14336
    shape.rows: [1, 4, 16, 256, 2048]
  - {device: cuda, dtype: half, shape: [large, models]}
