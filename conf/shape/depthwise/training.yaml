# Layers for the backward pass: a large one, one of MobileNetV2's, and two of ConvNeXt-T's.
grid:
  layout: [NCHW, NHWC]
cases:
  - {batch: 32, channels: 256, height: 96, width: 96, filter: 3, stride: 1}
  - {batch: 64, channels: 144, height: 56, width: 56, filter: 3, stride: 2}
  - {batch: 64, channels: 96, height: 56, width: 56, filter: 7, stride: 1}
  - {batch: 64, channels: 384, height: 14, width: 14, filter: 7, stride: 1}
