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
  help:
    template: |
      opsweep checks and times kernels that YAML describes.

        python -m runner op=hbc dtype=half -m        commas sweep: dtype=half,float
        python -m runner sweep=smoke                 a named sweep
        python -m runner --config-dir DIR op=NAME    your own YAML and modules
        python -m runner list [OP]                   the ops, or one op's variants, impls and shapes
        python -m runner report RUN                  a stored run's table
        python -m runner compare OLD NEW             is anything slower?
        python -m runner resume RUN                  measure what an interrupted run lacks

      Keys
        op, shape, dtype, device, timing, sweep      files of the groups below; shape=all takes every file
        variant, impl                                the op's own names
        shape.FIELD, timing.FIELD                    replace one field
        threads, seed, repeats, out                  CPU threads; the inputs' seed; fresh workers; the folder

      Groups
      $APP_CONFIG_GROUPS
      --cfg job shows the composed config, and --hydra-help lists Hydra's flags.
