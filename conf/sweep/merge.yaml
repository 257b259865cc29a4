description: The sweep of FBGEMM's merge benchmark
op: merge
shape: grid
variant: p2p
timing.timeout_s: 600
