num_logits: 16777216  # 2^24
num_bins: 5000
num_segments: 42
