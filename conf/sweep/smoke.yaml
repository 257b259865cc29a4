description: Every op and variant at its smallest size
shape: tiny
timing: quick
parts:
  - {op: glob(*)}
  - {op: glob(*), variant: [fwbw, input_gradient, weight_gradient, both_gradients]}
