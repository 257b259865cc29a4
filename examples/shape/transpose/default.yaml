cases:
  - {rows: 1024, cols: 1024}
  - {rows: 1000, cols: 3000}
  - {rows: 2048, cols: 2048}
