description: Every op and variant at its smallest size
op: glob(*)
shape: tiny
timing: quick
