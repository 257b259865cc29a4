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
    impls:
      numba:
        call: ops.calibration.histogram_binning_calibration
        skip: ops.backend.case.skip_without_compiler
      torch: ops.calibration.torch_form.plain
      compiled: {call: ops.calibration.torch_form.plain, compile: true, default: false}
      fbgemm: &fbgemm
        setup: ops.calibration.peers.fbgemm
        skip: ops.calibration.peers.fbgemm_skip
        needs:
          packages: [fbgemm_gpu]
          install: pip install fbgemm-gpu-cpu, or fbgemm-gpu for CUDA
  by_feature:
    reference: ops.calibration.reference.by_feature
    impls:
      numba:
        call: ops.calibration.histogram_binning_calibration_by_feature
        skip: ops.backend.case.skip_without_compiler
      torch: ops.calibration.torch_form.by_feature
      compiled: {call: ops.calibration.torch_form.by_feature, compile: true, default: false}
      fbgemm: *fbgemm
  generic:
    reference: ops.calibration.reference.generic
    impls:
      numba:
        call: ops.calibration.generic_histogram_binning_calibration_by_feature
        skip: ops.backend.case.skip_without_compiler
      torch: ops.calibration.torch_form.generic
      compiled: {call: ops.calibration.torch_form.generic, compile: true, default: false}
      fbgemm: *fbgemm
