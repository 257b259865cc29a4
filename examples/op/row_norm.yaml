description: A Numba kernel beside torch
inputs:
  - size: [rows, cols]
impls:
  torch: {call: torch.linalg.vector_norm, kwargs: {dim: 1}}
  mine:
    call: numba_kernels.row_norm
    needs: {devices: [cpu], dtypes: [float, double]}
