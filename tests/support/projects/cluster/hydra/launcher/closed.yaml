defaults: [submitit_slurm, _self_]
partition: closed
