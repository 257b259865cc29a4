batch: 8
tables: 5
rows: 50
length: 3
dims: [8, 40]
cases:
  - {}
  - {weights: [int8, int4, int2, fp16, fp32], ragged: true, pruned: 0.1, weighted: true, pooling: mean, bounds_check: warning}
