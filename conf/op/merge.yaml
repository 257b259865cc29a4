description: Look up and quantise on each source, then merge and restore on one device
dtypes: [half]
needs: {dtypes: [half]}
fields:
  batch: 1024
  dim: 300
  tables: 100
  rows: 100000
  length: 25
  wire: fp16
  sources: 0  # one on each visible GPU
  dst_device: null
  all_to_one_only: false
  skip_dequantization: false
  sweep_rules: false
probes: false  # its tables are packed, and its checks are scaled to the declared values
inputs: ops.embeddings.merge.bench.inputs
reference: ops.embeddings.merge.reference.side_by_side
check: ops.embeddings.merge.bench.check_rival
bytes: ops.embeddings.merge.bench.bytes_moved
metrics: ops.embeddings.merge.bench.metrics
skip: ops.embeddings.merge.bench.skip
baseline: fbgemm
variants:
  p2p: {description: merge}
  p2p_quant: {description: "quantise, merge, restore"}
  p2p_tbe: {description: "look up, quantise, merge, restore"}
  p2p_fused_tbe: {description: "look up with quantised output, merge, restore"}
impls:
  numba:
    setup: ops.embeddings.merge.pipeline.ours
    check: ops.embeddings.merge.bench.check
    metrics: ops.embeddings.merge.bench.our_metrics
    skip: ops.embeddings.merge.bench.skip_ours
  torch: {setup: ops.embeddings.merge.torch_form.pipeline}
  compiled: {setup: ops.embeddings.merge.torch_form.pipeline, compile: true, default: false}
  fbgemm:
    setup: ops.embeddings.merge.peers.pipeline
    skip: ops.embeddings.merge.peers.skip
    needs:
      packages: [fbgemm_gpu]
      install: pip install fbgemm-gpu-cpu, or fbgemm-gpu for CUDA
