description: Kernels that torch's profiler times too
fields: {n: 1, kind: add}
inputs: [{size: [n, n]}]
dtypes: [half]
impls:
  kernel: {setup: workloads.kernel}
