# The inputs of the MLPs in xformers' 2:4 benchmark.
cases:
  - {rows: 16384, cols: 2048}
  - {rows: 2048, cols: 5120}
  - {rows: 1024, cols: 8192}
  - {rows: 2048, cols: 8192}
  - {rows: 4096, cols: 8192}
  - {rows: 44160, cols: 1024}
  - {rows: 12288, cols: 1536}
