description: A linear layer converted by sparsify_, beside the dense layer
dtypes: [half]
needs: {dtypes: [half, bfloat16, float]}
fields:
  rows: 16
  in_features: 768
  out_features: 3072
  blocksize: 64
  empty: 0.8  # the share of blocks that are pruned
  group_size: 128
  layers: 1  # how many such layers a model has; it changes nothing in a case
inputs: ops.sparsity.linear.bench.inputs
fixed: [1, 3]  # the weight, and its pruned form
flops: ops.sparsity.linear.bench.flops
baseline: dense
variants:
  semi:
    description: "2:4"
    reference: ops.sparsity.linear.reference.pruned
    impls:
      dense: &dense
        setup: ops.sparsity.linear.bench.dense
        reference: ops.sparsity.linear.reference.dense
        bytes: ops.sparsity.linear.bench.dense_bytes
      numba: &numba
        setup: ops.sparsity.linear.bench.ours
        bytes: ops.sparsity.linear.bench.our_bytes
        metrics: ops.sparsity.linear.bench.our_metrics
        skip: ops.backend.case.skip_without_compiler
      tunable: &tunable
        description: the tiles that `make tune` searches; zeros are the built-in rule's choice
        setup: ops.sparsity.linear.bench.tunable
        params: {tile_rows: [0, 8, 16, 64, 128, 256], strips: [0, 1, 2, 3], split: [0, 1, 2, 4]}
        where: ["(tile_rows == 0) == (strips == 0)", "(strips == 1 and tile_rows <= 64) == (split > 0)", "tile_rows <= 4 * max(rows, 4)"]
        bytes: ops.sparsity.linear.bench.our_bytes
        skip: ops.sparsity.linear.bench.skip_tunable
        needs: {devices: [cuda], dtypes: [half, bfloat16]}
        default: false
      torch:
        setup: ops.sparsity.linear.peers.in_torch
        bytes: ops.sparsity.linear.bench.our_bytes
        skip: ops.sparsity.linear.peers.skip
        needs: {devices: [cuda], dtypes: [half, bfloat16]}
      torchao: &torchao
        setup: ops.sparsity.linear.peers.in_torchao
        bytes: ops.sparsity.linear.bench.our_bytes
        skip: ops.sparsity.linear.peers.skip_torchao
        needs: {devices: [cuda], dtypes: [half, bfloat16], packages: [torchao], install: "pip install 'torchao<0.19'"}
  block:
    description: square blocks
    reference: ops.sparsity.linear.reference.pruned
    impls:
      dense: *dense
      numba: *numba
      tunable: *tunable
      torch:
        setup: ops.sparsity.linear.peers.in_torch
        bytes: ops.sparsity.linear.bench.our_bytes
        skip: ops.sparsity.linear.peers.skip
      torchao: *torchao
  int8:
    description: 2:4 int8 weights, and inputs quantised at each call
    reference: ops.sparsity.linear.reference.int8
    impls:
      dense: *dense
      numba: *numba
      tunable: *tunable
      dense_fp8:
        description: torch's FP8 product alone, without quantising the input
        setup: ops.sparsity.linear.dense_peers.fp8
        reference: ops.sparsity.linear.dense_peers.fp8_result
        bytes: ops.sparsity.linear.dense_peers.fp8_bytes
        skip: ops.sparsity.linear.dense_peers.skip_fp8
        rtol: 0.03  # the tensor cores keep about 14 bits of its sums
        needs: {devices: [cuda], dtypes: [half, bfloat16]}
  int4:
    description: 2:4 int4 weights
    reference: ops.sparsity.linear.reference.int4
    impls:
      dense: *dense
      numba: *numba
      tunable: *tunable
      dense_int4:
        description: humming's kernel, for the unpruned weight in groups of the same size
        setup: ops.sparsity.linear.dense_peers.int4
        reference: ops.sparsity.linear.dense_peers.int4_result
        bytes: ops.sparsity.linear.dense_peers.int4_bytes
        skip: ops.sparsity.linear.dense_peers.skip_int4
        needs: {devices: [cuda], dtypes: [half, bfloat16], packages: [humming], install: "pip install 'humming-kernels[cu13]'"}
