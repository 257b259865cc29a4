description: Whole-model decoding, eagerly and in a CUDA graph
op: decode
parts:
  - {device: cpu, shape.layers: 1, shape.work: [generate, linear]}
  - {device: cuda, shape.work: generate}
  - {device: cuda, shape.work: [step, linear], timing.cuda_graph: true}
