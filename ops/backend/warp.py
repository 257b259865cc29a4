"""Intrinsics for CUDA kernels alone: shuffles, scans and cache hints."""

from typing import Any

from llvmlite import ir
from numba import cuda, int32, types, uint32
from numba.extending import intrinsic

from ops.backend.layout import helper

WARP = 32

_I32 = ir.IntType(32)


@intrinsic
def from_lane(_: Any, value: Any, lane: Any) -> Any:
    """The uint32 that `lane` holds. The whole warp must call it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        code = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        return builder.asm(ir.FunctionType(_I32, [_I32, _I32]), code, "=r,r,r", args, True)

    return uint32(uint32, int32), generate


@intrinsic
def capped_scan(_: Any, value: Any, cap: Any) -> Any:
    """The sum of `value` over this lane and the lower ones, or `cap` if that is less.

    Both are at most `cap`, which is under 2^31. The whole warp must call it.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        steps = [
            f"shfl.sync.up.b32 lower|exists, sum, {distance}, 0, -1;"
            "@exists add.u32 sum, sum, lower; min.u32 sum, sum, $2;"
            for distance in (1, 2, 4, 8, 16)
        ]
        registers = ".reg .u32 sum, lower; .reg .pred exists;"
        code = f"{{ {registers} mov.u32 sum, $1; {' '.join(steps)} mov.u32 $0, sum; }}"
        return builder.asm(ir.FunctionType(_I32, [_I32, _I32]), code, "=r,r,r", args, True)

    return uint32(uint32, uint32), generate


@helper
def capped_sum(value: int, cap: int) -> Any:
    """The whole warp's sum, under the terms of `capped_scan`."""
    return from_lane(capped_scan(value, cap), WARP - 1)


@helper
def lane_index() -> Any:
    return cuda.threadIdx.x & (WARP - 1)


@intrinsic
def prefetch(_: Any, pointer: Any, index: Any) -> Any:
    """Starts moving `pointer[index]` into L2, and does not wait for it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.ptrtoint(builder.gep(args[0], [args[1]]), ir.IntType(64))
        builder.asm(ir.FunctionType(ir.VoidType(), [address.type]), "prefetch.L2 [$0];", "l", [address], True)

    return types.void(pointer, types.int64), generate
