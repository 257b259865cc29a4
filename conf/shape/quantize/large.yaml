# The pooled rows of FBGEMM's merge benchmark, at the nearest dimension that all its operators take.
dims: [304]
grid:
  bits: [8, 4, 2]
cases:
  - {batch: 102400, tables: 1}
  - {batch: 1024, tables: 100}
