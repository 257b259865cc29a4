description: Depthwise 2-D convolution, fused with a scale, a shift and a ReLU, and its gradients
dtypes: [float]
fields:
  layout: NCHW
  batch: 1
  channels: 256
  height: 96
  width: 96
  multiplier: 1
  filter: [3, 3]  # or one number, as for the next two
  stride: [1, 1]
  dilation: [1, 1]
  padding: SAME
inputs: ops.depthwise.bench.inputs
reference: ops.depthwise.bench.expected
bytes: ops.depthwise.bench.bytes_moved
flops: ops.depthwise.bench.flops
metrics: ops.depthwise.bench.metrics
baseline: torch
variants:
  conv: {description: convolve}
  scale_shift: {description: "convolve, scale and shift"}
  relu: {description: "convolve, scale, shift and cut at zero"}
  fwbw: {description: "convolve, and find both gradients", backward: true, default: false}
  input_gradient: {description: the input's gradient alone, backward: only, default: false}
  weight_gradient: {description: the weight's gradient alone, backward: only, default: false}
  both_gradients: {description: the backward pass alone, backward: only, default: false}
impls:
  numba:
    setup: ops.depthwise.bench.ours
    metrics: ops.depthwise.bench.our_metrics
    skip: ops.backend.case.skip_without_compiler
  opencl:
    setup: ops.depthwise.opencl_bench.ours
    skip: ops.depthwise.opencl_bench.skip
    needs: {devices: [opencl], packages: [pyopencl]}
  torch: {setup: ops.depthwise.bench.rival}
  compiled: {setup: ops.depthwise.bench.rival, compile: true, default: false}
  tiled:
    description: the same kernels, with each of these tiles
    setup: ops.depthwise.bench.ours
    params: {tile_rows: [8], tile_cols: [2, 4, 8], unroll: [2, 4]}
    skip: ops.depthwise.bench.skip_tiled
    default: false
  tunable:
    description: the tiles that `make tune` searches; 0 is the built-in rule's choice
    setup: ops.depthwise.bench.tunable
    params:
      unroll: [0, 1, 2, 3, 4, 6, 7, 8]
      tile_rows: [0, 1, 2, 3, 4, 6, 7, 8]
      tile_cols: [0, 1, 2, 4, 7, 8]
      tile_channels: [0, 1, 2, 4, 8]
    where: ["tile_rows in (0, unroll)", "unroll * tile_cols <= 32", "layout == 'NHWC' or tile_channels == 0"]
    skip: ops.depthwise.bench.skip_tiled
    default: false
  copy:
    description: a copy of the input, as a yardstick
    call: ops.depthwise.bench.copy
    reference: ops.depthwise.bench.copy
    bytes: ops.depthwise.bench.bytes_copied
    flops: 0
    yardstick: true
    default: false
