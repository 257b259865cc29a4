inputs: [{size: [rows, cols]}]
variants:
  described:
    inputs:
      - {size: [rows, cols], strides: [1, 8]}
      - {size: [1e3], dtype: torch.int32, range: [2, rows]}
      - {size: [cols], dtype: bool}
      - {size: [rows, cols], strides: [0, 1]}
      - {size: [cols], dtype: FP16, range: [3, 4]}
      - {size: [1_000], mean: 100, std: 2}
      - [{size: [], distribution: ones}, {size: [3], distribution: lognormal}]
      - {value: 0.5}
      - {field: cols}
    impls: {only: contract.described}
  function:
    inputs: contract.nested_inputs
    impls: {only: contract.nested}
  keys:
    kwargs: {factor: 2}
    bytes: contract.bytes_moved
    flops: 500
    metrics: contract.metrics
    baseline: plain
    impls:
      tuned: {call: contract.scaled, params: {block: [1, 2], threads: 128}}
      plain: contract.scaled
      packed: {setup: contract.packed}
      takes_arguments: {setup: contract.takes_arguments}
      checked: {call: contract.off_by_half, check: contract.within_one}
      tolerant: {call: contract.off_by_half, atol: 0.6}
      own_reference: {call: contract.scaled, kwargs: {factor: 3}, reference: contract.tripled}
      skips: {call: contract.scaled, skip: contract.never}
      absent: {call: no_such_peer.scaled, needs: {packages: [no_such_peer]}}
      only_half: {call: contract.scaled, needs: {dtypes: [fp16]}}
      unnamed: {call: contract.scaled, default: false}
  inplace:
    inplace: [0]
    impls:
      halve: contract.halve_
      halve_and_return: contract.halve_and_return
      forgets: contract.forgets_to_halve
  several:
    impls: {torch: {call: torch.sort, kwargs: {stable: true}}, descending: {call: torch.sort, kwargs: {descending: true}}}
  unnamed:
    default: false
    impls: {only: torch.neg}
