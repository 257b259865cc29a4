# The first layer of the MLP in a 30B language model.
in_features: 8192
out_features: 24576
grid:
  rows: [1, 16, 2048]
