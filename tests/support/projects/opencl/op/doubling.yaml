inputs:
  - size: [256]
needs: {devices: [opencl]}
impls:
  torch: {call: doubling.on_host, needs: {devices: []}}
  honest: {setup: doubling.honest}
  slow_host: {setup: doubling.slow_host}
  waits: {setup: doubling.honest, kwargs: {wait: true}}
  unwritten: {setup: doubling.honest, kwargs: {unwritten: 1}}
  own_queue: {setup: doubling.own_queue}
  on_host: doubling.on_host
