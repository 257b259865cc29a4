description: A step of an image classifier, with and without converted depthwise layers
dtypes: [float]  # any other is autocast's
fields: {model: convnext_t, layout: NCHW, batch: 8, side: 224}
needs: {packages: [transformers]}
inputs: vision.inputs
reference: vision.logits
fixed: [1]
probes: false  # each would convert or compile the model again
bytes: 0
variants:
  training: {kwargs: {training: true}}
  inference: {kwargs: {training: false}}
impls:
  torch: {setup: vision.plain}
  converted: {setup: vision.converted}
  compiled: {setup: vision.compiled, default: false}
