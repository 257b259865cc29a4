device: [opencl, "opencl:99"]
timing: {iters: 5, warmup: 1}
parts:
  - {op: depthwise, shape: tiny}
  - {op: doubling, impl: [torch, honest, slow_host, waits, unwritten, own_queue, on_host]}
  - {op: doubling, impl: honest, timing: {cache: cold, iters: 1}}
