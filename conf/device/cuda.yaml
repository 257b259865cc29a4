name: cuda
aliases: [gpu]
backend: runner.worker.devices.cuda.CudaDevice
timer: runner.worker.timers.cupti.CuptiTimer  # which falls back to events
editor: ops.backend.kernel_code.Editor  # for dump_code and manual_code
cache: cold
tie_below: 0.01  # a smaller relative difference is never a win
probes: {Numba-CUDA: ops.backend.probes.on_cuda}  # for doctor, as is the next
install: get an NVIDIA GPU that nvidia-smi lists, a CUDA build of torch, and opsweep's `cuda` extra
