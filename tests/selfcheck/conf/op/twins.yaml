description: One function under two names
inputs: [{size: [n]}]
impls:
  first: torch.sin
  second: torch.sin
