description: Whole models with converted depthwise layers
op: vision
shape.model: [convnext_t, mobilenet_v2, efficientnet_b0]
shape.layout: [NCHW, NHWC]
parts:
  - {device: cpu, dtype: float, shape.batch: 2, timing: quick}
  - {device: cuda, dtype: half, shape.batch: 128, impl: [torch, converted, compiled]}
