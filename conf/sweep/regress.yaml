description: What `make baseline` and `make regress` measure
op: hbc
dtype: half
impl: [numba, torch]
threads: 1
