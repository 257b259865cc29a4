cases:
  - {rows: 256, cols: 1024}
  - {rows: 4096, cols: 64}
