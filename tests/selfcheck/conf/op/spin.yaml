description: Work of a known length
fields: {us: 100}
inputs: [{size: [1]}]
metrics: workloads.spin_truth
impls:
  spin: {setup: workloads.spin}
