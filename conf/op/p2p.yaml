description: Copy bandwidth between every pair of devices, and pinned host memory
fields: {src: host, dst: host, megabytes: 100}
matrix: [dst, src]
probes: false  # a copy does not look at its values
inputs: ops.embeddings.merge.bandwidth.inputs
reference: torch.clone
rtol: 0
atol: 0
bytes: ops.embeddings.merge.bandwidth.bytes_copied
metrics: ops.embeddings.merge.bandwidth.metrics
skip: ops.embeddings.merge.bandwidth.skip
impls:
  torch: {setup: ops.embeddings.merge.bandwidth.copy}
