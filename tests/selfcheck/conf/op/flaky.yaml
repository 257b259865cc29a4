description: Kernels that are wrong in one call of 20, at random
inputs: [{size: [n]}]
reference: torch.neg
impls:
  writes_a_wrong_value: {call: workloads.sometimes, kwargs: {writes: true}}
  skips_a_write: {call: workloads.sometimes, kwargs: {writes: false}}
