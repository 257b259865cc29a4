# From "Optimize Deep Learning GPU Operators with TVM: A Depthwise Convolution Example" (TVM blog, 2017).
layout: NCHW
batch: 1
grid:
  multiplier: [1, 2]
  filter: [3, 5]
