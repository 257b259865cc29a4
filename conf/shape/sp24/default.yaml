rows: 1024
cols: 1024
