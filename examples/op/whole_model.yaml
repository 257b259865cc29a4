description: A whole model converted by sparsify_, beside its dense form
dtypes: [half]
fields: {tokens: 16, width: 256, depth: 2}
inputs: whole_model.inputs
impls:
  dense: {call: whole_model.dense}
  sparse: {setup: whole_model.sparse, reference: whole_model.pruned_twin}
variants:
  semi: {kwargs: {config: semi}}
  block: {kwargs: {config: block}}
  int8: {kwargs: {config: int8}, rtol: 0.03}  # the twin does not round its inputs
  int4: {kwargs: {config: int4}}
