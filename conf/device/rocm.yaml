name: rocm
aliases: [hip]
clock: runner.worker.rocm_clock.RocmClock
cache: cold
tie_below: 0.01  # a smaller relative difference is never a win
