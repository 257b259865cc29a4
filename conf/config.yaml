defaults:
  - schema
  - op: null
  - shape@shape: ${op}/default
  - dtype: null
  - device: auto
  - timing: default
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none
  - _self_

hydra:
  job: {name: opsweep, chdir: false}
  output_subdir: null
  sweep: {dir: "${out}", subdir: ""}
