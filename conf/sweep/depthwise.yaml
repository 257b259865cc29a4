description: The depthwise figures of docs/performance.md
op: depthwise
parts:
  - {device: cpu, dtype: float, threads: [1, 2], impl: [numba, torch]}
  - {device: cuda, dtype: float, impl: [numba, torch, compiled, copy]}
  - {device: cuda, dtype: half, shape: large, impl: [numba, torch, compiled, copy]}
  - device: cuda
    dtype: half
    shape: [mobilenet_v2, efficientnet_b0, convnext_t]
    variant: relu
    impl: [numba, torch, compiled]
  - {device: cuda, dtype: float, shape: published, variant: conv, impl: [numba, torch]}
  - {device: opencl, dtype: float}
