rows: 16384
cols: 2048
