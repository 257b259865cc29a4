description: A whole benchmark with no Python
dtypes: [float, bfloat16]
inputs:
  - size: [rows, cols]
kwargs: {dim: -1}
impls:
  eager: torch.softmax
  special: torch.special.softmax
  compiled: {call: torch.softmax, compile: true, default: false}
