rows: 20
in_features: 32
hidden: 72
out_features: 30
grid:
  bias: [false, true]
