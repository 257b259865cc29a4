grid:
  bias: [false, true]
