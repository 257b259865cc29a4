batch: 2
channels: 8
height: 9
width: 16
grid:
  layout: [NCHW, NHWC]
cases:
  - {}
  - {filter: [4, 2], stride: [2, 1], multiplier: 2}
