# The tables of FBGEMM's merge benchmark.
batch: 1024
tables: 100
rows: 100000
length: 25
grid:
  dims: [[304], [64]]
