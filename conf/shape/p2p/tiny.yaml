megabytes: 1
grid:
  src: [host, 0, 1, 2, 3, 4, 5, 6, 7]
  dst: [host, 0, 1, 2, 3, 4, 5, 6, 7]
