name: rocm
aliases: [hip]
backend: runner.worker.devices.rocm.RocmDevice
timer: runner.worker.timers.cuda_events.CudaEventTimer
never_with: cuda  # torch is built for one or the other
cache: cold
tie_below: 0.01  # a smaller relative difference is never a win
install: get an AMD GPU and a ROCm build of torch  # for doctor
