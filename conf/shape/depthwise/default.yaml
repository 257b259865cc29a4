# The workload of TVM's depthwise recipe.
batch: 1
grid:
  layout: [NCHW, NHWC]
