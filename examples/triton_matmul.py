"""A matrix product in Triton, which op/matmul.yaml names. One program owns one block of the result."""

from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def _product(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, m: int, n: int, k: int,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    # Programs go down a band of GROUP blocks before they go across, so that neighbours share their inputs.
    in_band = GROUP * tl.cdiv(n, BLOCK_N)
    top, place = tl.program_id(0) // in_band * GROUP, tl.program_id(0) % in_band
    height = min(tl.cdiv(m, BLOCK_M) - top, GROUP)
    rows = ((top + place % height) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    cols = (place // height * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]

    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, k, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        left = tl.load(a + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), 0)
        right = tl.load(b + inner[:, None] * n + cols, (inner[:, None] < k) & (cols < n), 0)
        sums = tl.dot(left, right, sums)
    tl.store(out + rows * n + cols, sums, (rows < m) & (cols < n))


def matmul(
    a: torch.Tensor, b: torch.Tensor,
    block_m: int = 64, block_n: int = 64, block_k: int = 32, warps: int = 4, stages: int = 3, group: int = 8,
) -> torch.Tensor:  # fmt: skip
    (m, k), n = a.shape, b.shape[1]
    out, programs = a.new_empty(m, n), triton.cdiv(m, block_m) * triton.cdiv(n, block_n)
    _product[(programs,)](
        a, b, out, m, n, k, block_m, block_n, block_k, group, num_warps=warps, num_stages=stages
    )
    return out


# A block's three sides, the warps and the stages.
_SHORT_LIST = [
    (128, 256, 64, 8, 3), (256, 128, 64, 8, 3), (128, 128, 64, 4, 4), (128, 128, 32, 4, 4),
    (64, 256, 32, 4, 4), (128, 64, 32, 4, 4), (64, 128, 32, 4, 4), (64, 64, 64, 4, 4),
    (128, 32, 32, 4, 4), (32, 64, 32, 2, 5),
]  # fmt: skip
_autotuned = triton.autotune(
    [
        triton.Config(
            {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "GROUP": 8}, num_warps=warps, num_stages=stages
        )
        for m, n, k, warps, stages in _SHORT_LIST
    ],
    key=["m", "n", "k"],
)(_product)


def autotuned(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)
    _autotuned[lambda it: (triton.cdiv(m, it["BLOCK_M"]) * triton.cdiv(n, it["BLOCK_N"]),)](
        a, b, out, m, n, k
    )
    return out


def flops(case: Any) -> int:
    return int(2 * case.shape.m * case.shape.n * case.shape.k)
