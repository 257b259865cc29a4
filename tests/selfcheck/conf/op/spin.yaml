description: Work of a known length
fields: {us: 100}
inputs: [{size: [1]}]
impls:
  spin: {setup: workloads.spin}
