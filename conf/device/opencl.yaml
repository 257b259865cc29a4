name: opencl
backend: runner.worker.devices.opencl.OpenClDevice
timer: runner.worker.timers.opencl_events.OpenClEventTimer
opt_in: true  # torch cannot reach it, so only impls that name it in `needs` run on it
cache: hot
tie_below: 0.02  # a smaller relative difference is never a win
