# Few bags, each with many indices.
batch: 256
tables: 10
rows: 100000
length: 500
dims: [128]
