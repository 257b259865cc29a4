num_logits: 100
num_bins: 16
num_segments: 3
