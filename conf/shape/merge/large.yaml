# The defaults of FBGEMM's benchmark.
batch: 1024
dim: 300
tables: 100
rows: 100000
length: 25
grid:
  wire: [fp16, int8, int4]
