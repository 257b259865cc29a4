name: precise
rounds: 200
sample_s: 0.002
warmup_s: 0.2
precision: 0.005
min_time_s: 1
max_time_s: 5
budget_s: 20
