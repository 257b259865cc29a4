description: The embedding figures of docs/performance.md
dtype: half
parts:
  - {op: quantize, shape: large, threads: 1}
  - {op: tbe, shape: [large, long], impl: [numba, fbgemm], threads: 1}
  - {op: merge, shape: large, variant: p2p_quant, shape.dim: 304, shape.wire: int8, shape.sources: 1, threads: 1}
  - {op: merge, shape: large, variant: p2p, shape.dim: 304, shape.wire: fp16, shape.sources: 8, threads: 1}
  - {op: merge, device: cuda, variant: p2p, shape.dim: 160, shape.wire: fp16, shape.sources: 8}
  - {op: p2p}
