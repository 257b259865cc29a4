rows: 16384
in_features: 2048
hidden: 6144
out_features: 2048
