description: Row-wise quantisation to 8, 4 or 2 bits and back, of one table or many
dtypes: &dtypes [half, bfloat16, float]
needs: {dtypes: *dtypes}
fields: {batch: 1024, tables: 1, dims: [304], bits: 8}
inputs: ops.embeddings.quantize.bench.inputs
baseline: fbgemm
variants:
  quantize:
    reference: ops.embeddings.quantize.reference.quantize
    impls:
      numba: &numba
        setup: ops.embeddings.quantize.bench.ours
        skip: ops.backend.case.skip_without_compiler
        rtol: 0
        atol: 0
      torch: ops.embeddings.quantize.torch_form.quantize
      compiled:
        call: ops.embeddings.quantize.torch_form.quantize
        compile: true
        check: ops.embeddings.quantize.bench.check_roughly
        default: false
      fbgemm:
        setup: ops.embeddings.quantize.peers.quantize
        skip: ops.embeddings.quantize.peers.skip
        needs: &fbgemm
          packages: [fbgemm_gpu]
          install: pip install fbgemm-gpu-cpu, or fbgemm-gpu for CUDA
  restore:
    reference: ops.embeddings.quantize.reference.restore
    impls:
      numba: *numba
      torch: ops.embeddings.quantize.torch_form.restore
      compiled: {call: ops.embeddings.quantize.torch_form.restore, compile: true, default: false}
      fbgemm:
        setup: ops.embeddings.quantize.peers.restore
        skip: ops.embeddings.quantize.peers.skip
        needs: *fbgemm
