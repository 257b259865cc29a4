rows: 1024
grid:
  cols: [1000, 4096]
