batch: 128
dim: 304
tables: 10
rows: 10000
length: 25
grid:
  wire: [fp16, int8, int4]
