# The distinct depthwise layers of EfficientNet-B0, on a 224x224 image.
batch: 32
grid:
  layout: [NCHW, NHWC]
cases:
  - {channels: 32, height: 112, width: 112, filter: 3, stride: 1}
  - {channels: 96, height: 112, width: 112, filter: 3, stride: 2}
  - {channels: 144, height: 56, width: 56, filter: 3, stride: 1}
  - {channels: 144, height: 56, width: 56, filter: 5, stride: 2}
  - {channels: 240, height: 28, width: 28, filter: 5, stride: 1}
  - {channels: 240, height: 28, width: 28, filter: 3, stride: 2}
  - {channels: 480, height: 14, width: 14, filter: 3, stride: 1}
  - {channels: 480, height: 14, width: 14, filter: 5, stride: 1}
  - {channels: 672, height: 14, width: 14, filter: 5, stride: 1}
  - {channels: 672, height: 14, width: 14, filter: 5, stride: 2}
  - {channels: 1152, height: 7, width: 7, filter: 5, stride: 1}
  - {channels: 1152, height: 7, width: 7, filter: 3, stride: 1}
