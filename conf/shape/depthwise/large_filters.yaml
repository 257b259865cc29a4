channels: 128
height: 56
width: 56
grid:
  layout: [NCHW, NHWC]
cases:
  - {batch: 32, filter: 13}
  - {batch: 16, filter: 31}
  - {batch: 32, filter: [1, 31]}
  - {batch: 32, filter: [7, 1]}
  - {batch: 32, filter: 3, dilation: 4}
