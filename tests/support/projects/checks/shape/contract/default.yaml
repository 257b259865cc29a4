rows: 6
cols: 50
