fields: {n: 1}
inputs: [{size: [n]}]
reference: torch.neg
impls:
  first: {call: torch.neg, skip: logged.begin}
  second: {setup: logged.logging_neg}
  wrong: {call: logged.wrong_in_double, default: false}
