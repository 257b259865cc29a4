description: The calibration figures of docs/performance.md
op: hbc
dtype: [half, float]
parts:
  - {device: cpu, shape: [tiny, default, medium], threads: 1}
  - {device: cuda, shape: [default, medium, large]}
