description: Making a matrix 2:4 sparse in both directions, and applying its mask to another
dtypes: [half]
needs: {dtypes: [half, bfloat16, float]}
fields: {rows: 1024, cols: 1024}
probes: false  # the inputs have no ties, which libraries break differently
inputs: ops.sparsity.bench.inputs
bytes: ops.sparsity.bench.bytes_moved
baseline: xformers
rtol: 0
atol: 0
variants:
  sparsify:
    description: choose the mask, and compress the matrix and its transpose
    reference: ops.sparsity.reference.sparsify
    impls:
      torch: {call: ops.sparsity.reference.sparsify, description: "a sort, and a masked dense result"}
      numba:
        call: ops.sparsity.sparsify24
        check: ops.sparsity.bench.check_both_ways
        skip: ops.backend.case.skip_without_compiler
      xformers:
        setup: ops.sparsity.peers.sparsify
        check: ops.sparsity.peers.check_sparsify
        skip: ops.sparsity.peers.skip
        needs: &xformers {devices: [cuda], dtypes: [half, bfloat16], packages: [xformers]}
  apply_dense:
    description: a known mask on a row-major matrix
    reference: ops.sparsity.bench.expected_apply
    impls: &apply
      torch: {setup: ops.sparsity.bench.torch_apply}
      numba: {setup: ops.sparsity.bench.our_apply, skip: ops.backend.case.skip_without_compiler}
      xformers: {setup: ops.sparsity.peers.apply, skip: ops.sparsity.peers.skip, needs: *xformers}
  apply_dense_t:
    description: the same on a column-major matrix, with a row-major result
    reference: ops.sparsity.bench.expected_apply
    impls: *apply
  clone:
    description: a copy, as a yardstick
    reference: torch.clone
    baseline: torch
    impls: {torch: torch.clone}
