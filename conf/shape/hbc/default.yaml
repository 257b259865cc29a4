# The size of FBGEMM's own benchmark.
num_logits: 5000
num_bins: 5000
num_segments: 42
