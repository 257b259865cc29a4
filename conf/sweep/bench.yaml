description: Every figure of docs/performance.md
sweep: [hbc, embeddings, depthwise, sp24, sparse_linear]
