grid:
  bits: [8, 4, 2]
cases:
  - {batch: 4096, tables: 1, dims: [304]}
  - {batch: 256, tables: 20, dims: [16, 64, 112, 304]}
