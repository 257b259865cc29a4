batch: 128
tables: 10
rows: 10000
cases:
  - {}
  - {zipf: 1.05}
  - {dims: [64], ragged: true}
