description: A Numba matrix product in blocks, with 360 configs
shapes: {n: 192}
inputs: [{size: [n, n]}, {size: [n, n]}]
impls:
  torch: torch.mm
  numba:
    call: blocked.product
    params:
      rows: [1, 2, 4, 8, 16, 32, 64, 96, 192]
      cols: [4, 8, 16, 32, 48, 64, 96, 192]
      depth: [2, 8, 32, 64, 192]
