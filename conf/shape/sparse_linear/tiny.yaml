rows: 5
in_features: 128
out_features: 64
blocksize: 16
