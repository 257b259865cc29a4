name: opencl
clock: runner.worker.opencl_clock.OpenClClock
opt_in: true  # torch cannot reach it, so only impls that name it in `needs` run on it
cache: hot
tie_below: 0.02  # a smaller relative difference is never a win
