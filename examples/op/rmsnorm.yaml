description: A Triton kernel with a backward pass and a parameter to tune
dtypes: [half, bfloat16]
inputs:
  - {size: [tokens, hidden], requires_grad: true}
  - {size: [hidden], requires_grad: true}
variants:
  fw: {}
  fwbw: {backward: true}
impls:
  torch: torch_forms.rms_norm
  triton:
    call: triton_kernels.rms_norm
    kwargs: {eps: 1e-6, width: {field: hidden}}
    params: {block: [512, 1024]}
    needs: {devices: [cuda], packages: [triton]}
