batch: 32
grid:
  layout: [NCHW, NHWC]
