# The first layer of the MLP in ViT-B.
grid:
  rows: [1, 16]
