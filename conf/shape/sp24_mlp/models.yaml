# The MLPs of xformers' 2:4 benchmark.
cases:
  - {rows: 16384, in_features: 2048, hidden: 6144, out_features: 2048}
  - {rows: 2048, in_features: 5120, hidden: 15360, out_features: 5120}  # a 13B language model
  - {rows: 1024, in_features: 8192, hidden: 24576, out_features: 8192}  # 30B
  - {rows: 2048, in_features: 8192, hidden: 24576, out_features: 8192}
  - {rows: 4096, in_features: 8192, hidden: 24576, out_features: 8192}
  - {rows: 44160, in_features: 1024, hidden: 4096, out_features: 1024}  # DINO ViT-L
  - {rows: 12288, in_features: 1536, hidden: 6144, out_features: 1536}  # DINO ViT-g
