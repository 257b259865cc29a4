inputs: [{size: [1000, 1000]}]
variants:
  values:
    impls:
      right: wrong.right
      unwritten: wrong.unwritten
      last_row_unwritten: wrong.last_row_unwritten
      one_bad_element: wrong.one_bad_element
      nan: wrong.nan
      shape: wrong.shape
      dtype: wrong.dtype
      nothing: wrong.nothing
      changed_input: wrong.changed_input
      transposed_input: wrong.transposed_input
      cached: wrong.cached
      cached_by_address: wrong.cached_by_address
      ten_calls: wrong.ten_calls
      ten_calls_per_setup: {setup: wrong.ten_calls_per_setup}
      also_right: wrong.right
  tiny_values:
    inputs: [{size: [300], std: 1e-20}]
    impls: {right: wrong.right, zeros: torch.zeros_like}
  sparse:
    impls: {right: wrong.masked, skips_the_zeros: wrong.skips_the_zeros}
  gradients:
    backward: true
    inputs: [{size: [300], requires_grad: true}]
    impls: {right: wrong.right, wrong_gradient: wrong.wrong_gradient, no_gradient: wrong.no_gradient}
