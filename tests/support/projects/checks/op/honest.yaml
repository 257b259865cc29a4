dtypes: [half, bfloat16, float]
variants:
  matmul:
    inputs: [{size: [32, 4096]}, {size: [4096, 32]}]
    impls: {torch: torch.matmul, split: honest.split_matmul}
  softmax:
    inputs: [{size: [32, 30000]}]
    kwargs: {dim: -1}
    impls: {torch: torch.softmax, stepwise: honest.softmax}
  layer_norm:
    inputs: [{size: [128, 2048]}, {size: [2048]}, {size: [2048]}]
    impls: {torch: honest.layer_norm, stepwise: honest.stepwise_layer_norm}
  sum:
    inputs: [{size: [1000000]}]
    impls: &sums {torch: torch.sum, blockwise: honest.blockwise_sum, running: honest.running_sum}
  positive_sum:
    inputs: [{size: [1000000], range: [0, 0.1]}]
    impls: *sums
  row_sums:
    inputs: [{size: [100, 20000]}]
    kwargs: {dim: 1}
    impls: {torch: torch.sum}
  attention:
    backward: true
    inputs: [&head {size: [1, 2, 128, 64], requires_grad: true}, *head, *head]
    impls: {torch: honest.attention, stepwise: honest.stepwise_attention}
  cross_entropy:
    backward: true
    inputs: [{size: [32, 10000], requires_grad: true}, {size: [32], dtype: int64, range: [0, 10000]}]
    impls: {torch: torch.nn.functional.cross_entropy}
  peaked_softmax:
    inputs: [{size: [32, 1000], std: 4}]
    kwargs: {dim: -1}
    impls: {stepwise: honest.softmax}
