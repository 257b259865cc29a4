# The distinct depthwise layers of MobileNetV2, on a 224x224 image.
batch: 32
grid:
  layout: [NCHW, NHWC]
cases:
  - {channels: 32, height: 112, width: 112, filter: 3, stride: 1}
  - {channels: 96, height: 112, width: 112, filter: 3, stride: 2}
  - {channels: 144, height: 56, width: 56, filter: 3, stride: 1}
  - {channels: 144, height: 56, width: 56, filter: 3, stride: 2}
  - {channels: 192, height: 28, width: 28, filter: 3, stride: 1}
  - {channels: 192, height: 28, width: 28, filter: 3, stride: 2}
  - {channels: 384, height: 14, width: 14, filter: 3, stride: 1}
  - {channels: 576, height: 14, width: 14, filter: 3, stride: 1}
  - {channels: 576, height: 14, width: 14, filter: 3, stride: 2}
  - {channels: 960, height: 7, width: 7, filter: 3, stride: 1}
