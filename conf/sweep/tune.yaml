description: The library's own tiles, for `python -m runner tune`
impl: tunable
budget: 40
parts:
  - {op: depthwise, variant: relu, device: cpu, dtype: float, budget: 20}
  - {op: depthwise, variant: relu, device: cuda, dtype: float, shape: [default, published]}
  - {op: depthwise, variant: relu, device: cuda, dtype: half, shape: [large, mobilenet_v2, efficientnet_b0, convnext_t]}
  - {op: depthwise, variant: conv, device: cuda, dtype: half, shape: large_filters}
  - op: depthwise
    variant: [input_gradient, weight_gradient]
    device: cuda
    dtype: half
    shape: [training, mobilenet_v2, efficientnet_b0, convnext_t]
  - {op: depthwise, variant: both_gradients, device: cuda, dtype: half, shape: large}
  - {op: sparse_linear, device: cuda, dtype: half, shape: [large, models]}
