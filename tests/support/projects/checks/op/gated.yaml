fields: {n: 1}
inputs: [{size: [n]}]
impls:
  first: {call: torch.neg, skip: faults.gate}
  second: torch.negative
