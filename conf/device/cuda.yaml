name: cuda
aliases: [gpu]
clock: runner.worker.cuda_clock.CudaClock
cache: cold
tie_below: 0.01  # a smaller relative difference is never a win
