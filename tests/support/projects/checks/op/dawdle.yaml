inputs: [{size: [4]}]
reference: torch.neg
impls:
  mine: faults.dawdles
