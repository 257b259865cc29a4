inputs: [{size: [100]}]
variants:
  faulty:
    impls:
      right: torch.neg
      raises: faults.raises
      segfaults: faults.segfaults
      segfaults_while_timed: faults.segfaults_while_timed
      exits: faults.exits
      exits_at_once: faults.exits_at_once
      hangs: faults.hangs
      runs_out_of_memory: faults.runs_out_of_memory
      prints: faults.prints
      poisons_cuda: {call: faults.poisons_cuda, needs: {devices: [cuda]}}
      synchronises: {call: faults.synchronises, needs: {devices: [cuda]}}
      strays: {setup: faults.strays, needs: {devices: [cuda]}}
      also_right: torch.neg
  no_float64:
    impls: {first: faults.not_in_float64, second: torch.neg}
  afterwards:
    impls: {right: torch.neg, compiles_slowly: faults.compiles_slowly}
