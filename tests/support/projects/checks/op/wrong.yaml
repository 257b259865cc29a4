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
  masked:
    impls: {right: wrong.scores, only_the_mask: wrong.only_the_mask}
  heavy_tail:
    inputs: [{size: [100, 100], std: 5}]
    impls: {right: torch.exp, drops_small_values: wrong.drops_small_values}
  shared_buffer:
    inputs: [{size: [300]}]
    impls:
      right: wrong.into_shared_buffer
      writes_part: {call: wrong.into_shared_buffer, kwargs: {count: 256}}
  module:
    backward: true
    inputs: wrong.layer
    impls: {right: wrong.apply, frozen_weights: wrong.frozen_weights}
  unverifiable:
    inputs: [{size: [300], range: [-2, -1]}]
    impls:
      all_nan: torch.log
      vague_check: {call: torch.abs, reference: torch.neg, check: wrong.distance}
  settings:
    inputs: wrong.constant
    impls: {meddles: wrong.meddles, minds: wrong.minds}
