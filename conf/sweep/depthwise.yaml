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
  - {device: cpu, dtype: [float, bfloat16], threads: 2, shape: training, shape.batch: 4, variant: fwbw}
  - {device: cuda, dtype: half, shape: training, variant: fwbw}
  - {device: cpu, dtype: float, threads: 2, shape: large_filters, shape.batch: 1, variant: conv}
  - {device: cuda, dtype: half, shape: large_filters, variant: conv}
  - device: cpu
    dtype: bfloat16
    threads: 2
    shape: [mobilenet_v2, efficientnet_b0, convnext_t]
    shape.batch: 4
    timing: quick
    variant: conv
  - {device: opencl, dtype: float}
