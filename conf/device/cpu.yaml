name: cpu
backend: runner.worker.devices.cpu.CpuDevice
timer: runner.worker.timers.wall.WallTimer
cache: hot
tie_below: 0.02  # a smaller relative difference is never a win
probes: {Numba: ops.backend.probes.on_cpu}  # for doctor
