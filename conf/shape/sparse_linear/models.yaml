# The two layers of each model's MLP.
grid:
  rows: [1, 16, 256, 4096]
cases:
  - {in_features: 4096, out_features: 14336}  # Llama 3 8B
  - {in_features: 14336, out_features: 4096}
  - {in_features: 1280, out_features: 5120}  # ViT-H
  - {in_features: 5120, out_features: 1280}
