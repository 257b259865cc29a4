description: The same result, with a known share of extra work
fields: {n: 1, extra: 0.1}
inputs: workloads.with_spare
impls:
  plain: {setup: workloads.sine}
  more: {setup: workloads.sine, kwargs: {extra: {field: extra}}}
