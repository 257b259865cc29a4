description: 2:4 sparsifying and the sparse MLPs, on the shapes of xformers' benchmark
op: [sp24, sp24_mlp]
parts:
  - {device: cpu, shape: default}
  - {device: cuda, shape: models}
