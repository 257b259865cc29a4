cases:
  - {rows: 64, cols: 128}
  - {rows: 37, cols: 70}
