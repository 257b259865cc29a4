batch: 16
grid:
  bits: [8, 4]
cases:
  - {tables: 1, dims: [24]}
  - {tables: 3, dims: [8, 40, 16]}
