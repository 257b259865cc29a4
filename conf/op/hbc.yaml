description: Histogram binning calibration of logits, as in FBGEMM
dtypes: [half, bfloat16, float, double]
fields: {num_logits: 5000, num_bins: 5000, num_segments: 42}
inputs: ops.calibration.bench.inputs
check: ops.calibration.bench.check
bytes: ops.calibration.bench.bytes_moved
flops: ops.calibration.bench.flops
baseline: fbgemm
variants:
  plain:
    reference: ops.calibration.reference.plain
    fixed: [1, 2]  # the tables of counts
    impls:
      numba:
        call: ops.calibration.histogram_binning_calibration
        skip: ops.backend.case.skip_without_compiler
      torch: ops.calibration.torch_form.plain
      compiled: {call: ops.calibration.torch_form.plain, compile: true, default: false}
      fbgemm: &fbgemm
        setup: ops.calibration.peers.fbgemm
        skip: ops.calibration.peers.fbgemm_skip
        probes: false  # it reads bin -1 for a logit so low that its probability is 0
        needs:
          packages: [fbgemm_gpu]
          install: pip install fbgemm-gpu-cpu, or fbgemm-gpu for CUDA
  by_feature:
    reference: ops.calibration.reference.by_feature
    fixed: [4, 5]
    impls:
      numba:
        call: ops.calibration.histogram_binning_calibration_by_feature
        skip: ops.backend.case.skip_without_compiler
      torch: ops.calibration.torch_form.by_feature
      compiled: {call: ops.calibration.torch_form.by_feature, compile: true, default: false}
      fbgemm: *fbgemm
  generic:
    reference: ops.calibration.reference.generic
    fixed: [4, 5, 6]  # and the sorted boundaries
    impls:
      numba:
        call: ops.calibration.generic_histogram_binning_calibration_by_feature
        skip: ops.backend.case.skip_without_compiler
      torch: ops.calibration.torch_form.generic
      compiled: {call: ops.calibration.torch_form.generic, compile: true, default: false}
      fbgemm: *fbgemm
