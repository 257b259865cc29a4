description: Decoding with a converted Llama, beside its dense form
dtypes: [bfloat16]
# The sizes are Llama 3 8B's. `work` is generate, step (with a static cache) or linear (a step's linear layers).
fields: {work: generate, layers: 8, hidden: 4096, intermediate: 14336, vocabulary: 4096}
needs: {packages: [transformers]}
inputs: decode.inputs
fixed: [1]
bytes: 0  # the dense model's would give a converted one a false roofline
probes: false  # each would convert the model again
rtol: 0.05  # the twin rounds its weights, and not an int8 layer's inputs
impls:
  dense: {setup: decode.dense, reference: decode.unpruned}
  sparse: {setup: decode.sparse, reference: decode.pruned_twin}
variants:
  semi: {kwargs: {config: semi, work: {field: work}}}
  int8: {kwargs: {config: int8, work: {field: work}}}
  int4: {kwargs: {config: int4, work: {field: work}}}
