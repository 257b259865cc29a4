num_logits: 1048576  # 2^20
num_bins: 5000
num_segments: 42
