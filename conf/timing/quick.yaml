name: quick
rounds: 30
sample_s: 0.0001
warmup_s: 0.001
precision: 0.05
min_time_s: 0
max_time_s: 0.01
budget_s: 0.5
