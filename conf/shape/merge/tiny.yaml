batch: 8
dim: 16
tables: 3
rows: 50
length: 3
sources: 2
grid:
  wire: [fp16, int8, int4]
