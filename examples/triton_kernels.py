"""RMSNorm in Triton, which op/rmsnorm.yaml names. One program owns one row."""

from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def _forward(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, scales: tl.tensor, eps: float,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        value = tl.load(x + row * WIDTH + at, at < WIDTH, 0).to(tl.float32)
        squares += value * value
    scale = tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    tl.store(scales + row, scale)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        value = tl.load(x + row * WIDTH + at, at < WIDTH, 0).to(tl.float32)
        tl.store(out + row * WIDTH + at, value * scale * tl.load(weight + at, at < WIDTH, 0), at < WIDTH)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float, width: int, block: int
    ) -> torch.Tensor:
        out, scales = torch.empty_like(x), x.new_empty((len(x), 1), dtype=torch.float32)
        _forward[(len(x),)](x, weight, out, scales, eps, width, block)
        ctx.save_for_backward(x, weight, scales)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """In plain torch, to keep the example short."""
        x, weight, scales = ctx.saved_tensors
        normal, weighted = x * scales, upstream.float() * weight
        of_x = scales * (weighted - normal * (weighted * normal).mean(1, keepdim=True))
        return of_x.to(x.dtype), (upstream * normal).sum(0).to(weight.dtype), None, None, None


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float, width: int, block: int) -> torch.Tensor:
    return _RmsNorm.apply(x.contiguous(), weight, eps, width, block)
