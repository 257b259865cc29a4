op: logged
device: card
hydra/launcher: submitit_slurm
hydra.launcher.timeout_min: 20
parts:
  - dtype: float
    hydra.launcher: {cpus_per_task: 2, setup: [export CARD=Old]}
  - dtype: double
    hydra.launcher:
      partition: other
      setup: ["export MODEL='New, 2'", export CARD="$MODEL"]
      additional_parameters: {time-min: 20}  # with less, backfill may lower the limit
