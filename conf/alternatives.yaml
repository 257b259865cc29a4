# What `capture` adds to the op file of each of these operators. An impl is written only if its `skip` lets some
# case through. Those that change the result are off by default, and are checked against their own definitions.
aten::convolution:
  impls:
    opsweep: {call: ops.depthwise.aten.convolution, skip: ops.depthwise.aten.skip}
aten::convolution_backward:
  impls:
    opsweep: {call: ops.depthwise.aten.convolution_backward, skip: ops.depthwise.aten.skip}

aten::mm: &linear
  impls:
    opsweep_semi: &sparse
      description: a weight that is pruned to 2:4
      setup: ops.sparsity.linear.aten.converted
      reference: ops.sparsity.linear.aten.expected
      skip: ops.sparsity.linear.aten.skip
      kwargs: {format: semi}
      default: false
    opsweep_int8: {<<: *sparse, description: a 2:4 weight in int8, kwargs: {format: int8}}
    opsweep_int4: {<<: *sparse, description: a 2:4 weight in int4, kwargs: {format: int4}}
aten::addmm: *linear

aten::_embedding_bag_forward_only: &bags
  scratch: [1, 2, 3]  # only a backward pass would read them
  impls:
    opsweep: {setup: ops.embeddings.bags.aten.converted, skip: ops.embeddings.bags.aten.skip}
    opsweep_int8: &quantised
      description: a table in int8
      setup: ops.embeddings.bags.aten.converted
      reference: ops.embeddings.bags.aten.expected
      skip: ops.embeddings.bags.aten.skip
      kwargs: {weight_type: int8}
      default: false
    opsweep_int4: {<<: *quantised, description: a table in int4, kwargs: {weight_type: int4}}
# torch calls this one for any table that could be trained, in inference too.
aten::_embedding_bag:
  <<: *bags
  unless: [aten::_embedding_bag_backward, aten::_embedding_bag_dense_backward]
