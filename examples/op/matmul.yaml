description: A Triton matrix product with about 2,000 configs to tune
dtypes: [half]
inputs:
  - size: [m, k]
  - size: [k, n]
flops: triton_matmul.flops
needs: {devices: [cuda]}
impls:
  torch: torch.mm
  triton:
    call: triton_matmul.matmul
    params:
      block_m: [16, 32, 64, 128, 256]
      block_n: [16, 32, 64, 128, 256]
      block_k: [16, 32, 64, 128]
      warps: [2, 4, 8]
      stages: [2, 3, 4, 5]
      group: [1, 8]
    where:
      - "block_m * block_n <= 256 * 32 * warps"  # the sums fit a thread's registers
      - "2 * (block_m + block_n) * block_k * stages <= 227 * 1024"  # the stages fit shared memory
    needs: {packages: [triton]}
  autotuned:
    description: triton.autotune over a short list of configs
    call: triton_matmul.autotuned
    needs: {packages: [triton]}
