# One departure at a time from uniform, equal bags over INT4 tables.
batch: 512
tables: 20
rows: 100000
dims: [128]
cases:
  - grid: {weights: [[int4], [int8], [int2], [fp16], [fp32]]}
  - {weights: [int8, int4, int2, fp16, fp32], dims: [16, 64, 112, 304]}
  - {zipf: 1.05}
  - {ragged: true}
  - {pruned: 0.2}
  - {weighted: true}
  - {pooling: mean}
  - {bounds_check: warning}
  - grid: {output: [int8, int4]}
