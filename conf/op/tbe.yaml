description: Embedding bags over many quantised tables, as in FBGEMM's inference module
dtypes: &dtypes [half, bfloat16, float]
needs: {dtypes: *dtypes}
fields:
  batch: 1024
  tables: 100
  dims: [304]
  weights: [int4]
  rows: 100000
  length: 25
  ragged: false
  zipf: 0.0
  pruned: 0.0
  weighted: false
  pooling: sum
  output: float
  bounds_check: none
inputs: ops.embeddings.bags.bench.inputs
reference: ops.embeddings.bags.reference.pooled
check: ops.embeddings.bags.bench.check
bytes: ops.embeddings.bags.bench.bytes_moved
baseline: fbgemm
impls:
  numba:
    setup: ops.embeddings.bags.bench.ours
    skip: ops.backend.case.skip_without_compiler
  torch: ops.embeddings.bags.torch_form.pooled
  compiled: {call: ops.embeddings.bags.torch_form.pooled, compile: true, default: false}
  fbgemm:
    setup: ops.embeddings.bags.peers.fbgemm
    check: ops.embeddings.bags.bench.check_peer
    skip: ops.embeddings.bags.peers.skip
    needs:
      packages: [fbgemm_gpu]
      install: pip install fbgemm-gpu-cpu, or fbgemm-gpu for CUDA
