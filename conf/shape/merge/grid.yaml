# FBGEMM's sweep. By its rules a batch is multiplied by 8 // sources, and the largest cases are skipped.
sweep_rules: true
grid:
  batch: [128, 256, 512, 1024, 2048]
  dim: [16, 64, 112, 304]
  tables: [25, 50, 100, 400, 800]
