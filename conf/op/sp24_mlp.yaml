description: A two-layer MLP in training, dense and with 2:4 activations or weights
dtypes: [half]
needs: {dtypes: [half, bfloat16, float]}
fields: {rows: 128, in_features: 128, hidden: 384, out_features: 128, bias: false}
probes: false  # another mask would be as right, and its check allows for that only on these values
inputs: ops.sparsity.mlp_bench.inputs
check: ops.sparsity.mlp_bench.check
flops: ops.sparsity.mlp_bench.flops
baseline: dense
variants:
  fw: {description: "the forward pass, with autograd recording"}
  fwbw: {description: the forward and backward passes}
  step:
    description: four micro-batches through modules, which share a packed weight
    setup: ops.sparsity.mlp.in_micro_batches
    impls:
      dense: {kwargs: {sparse: false}, reference: ops.sparsity.mlp_bench.expected_step}
      w24:
        description: Sparse24Linear
        kwargs: {sparse: true}
        reference: ops.sparsity.mlp_bench.expected_step
        metrics: ops.sparsity.mlp_bench.notes
        skip: ops.backend.case.skip_without_compiler
impls:
  dense: {call: ops.sparsity.mlp.dense, reference: ops.sparsity.mlp_bench.expected}
  dense_mask:
    description: the numbers of act24, from dense products
    call: ops.sparsity.mlp.dense_mask
    reference: ops.sparsity.mlp_bench.expected_act24
    skip: ops.backend.case.skip_without_compiler
  act24:
    description: sparsifies the first layer's output, before GELU
    call: ops.sparsity.mlp.act24
    reference: ops.sparsity.mlp_bench.expected_act24
    metrics: ops.sparsity.mlp_bench.notes
    skip: ops.backend.case.skip_without_compiler
  w24:
    description: sparsifies both weights at every call
    call: ops.sparsity.mlp.w24
    reference: ops.sparsity.mlp_bench.expected_w24
    metrics: ops.sparsity.mlp_bench.notes
    skip: ops.backend.case.skip_without_compiler
