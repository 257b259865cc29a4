description: A depthwise kernel in CUDA C to tune, beside torch's and opsweep's
inputs:
  - size: [batch, channels, height, width]
  - size: [channels, 1, 3, 3]
impls:
  torch: torch_forms.conv3x3
  numba: ops.depthwise.depthwise_conv2d
  cuda_c:
    source: conv3x3.cu
    outputs: [{size: [batch, channels, height, width]}]
    args: [in0, in1, out0, {int32: channels}, {int32: height}, {int32: width}]
    kwargs: {BLOCK_X: 32, BLOCK_Y: 4}  # the default
    params:
      BLOCK_X: [8, 16, 32, 64, 128]
      BLOCK_Y: [1, 2, 4, 8, 16]
      TILE_X: [1, 2, 3, 4]
      TILE_Y: [1, 2, 3, 4, 6]
      SHARED: [0, 1]
    where: ["32 <= BLOCK_X * BLOCK_Y <= 1024"]
    grid: ["batch * channels", "cdiv(width, BLOCK_X * TILE_X)", "cdiv(height, BLOCK_Y * TILE_Y)"]
    block: [BLOCK_X, BLOCK_Y]
    shared: "SHARED * 4 * (BLOCK_X * TILE_X + 2) * (BLOCK_Y * TILE_Y + 2)"
    needs: {dtypes: [float]}
