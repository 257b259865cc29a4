description: The calibration figures of docs/performance.md
op: hbc
dtype: [half, float]
parts:
  - {device: cpu, shape: [default, medium], threads: 1}
  - {device: cuda, shape: [default, large]}
