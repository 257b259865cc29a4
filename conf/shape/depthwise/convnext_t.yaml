# The distinct depthwise layers of ConvNeXt-T, on a 224x224 image.
batch: 32
grid:
  layout: [NCHW, NHWC]
cases:
  - {channels: 96, height: 56, width: 56, filter: 7, stride: 1}
  - {channels: 192, height: 28, width: 28, filter: 7, stride: 1}
  - {channels: 384, height: 14, width: 14, filter: 7, stride: 1}
  - {channels: 768, height: 7, width: 7, filter: 7, stride: 1}
