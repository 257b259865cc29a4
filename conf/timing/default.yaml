name: default
rounds: 60
sample_s: 0.001
warmup_s: 0.02
precision: 0.02
min_time_s: 0.1
max_time_s: 0.25
budget_s: 3
