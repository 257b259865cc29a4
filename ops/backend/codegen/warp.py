"""Intrinsics for CUDA kernels alone: shuffles, scans, shared memory and cache hints."""

from typing import Any

from llvmlite import ir
from numba import cuda, int32, int64, types, uint32
from numba.extending import intrinsic

from ops.backend.codegen.floats import bits_of, float32_from
from ops.backend.codegen.raw import constants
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
def running_max(value: int) -> Any:
    """The largest uint32 of this lane and the lower ones. The whole warp must call it."""
    largest = uint32(value)
    for step in range(5):
        largest = max(largest, from_lane(largest, max(lane_index() - (1 << step), 0)))
    return largest


@helper
def group_extremes(low: float, high: float, lanes: int) -> Any:
    """The least `low` and the greatest `high` of each group of `lanes`, a power of two.

    Both are float32, and neither is NaN. The whole warp must call it.
    """
    distance = uint32(lanes >> 1)
    while distance:
        other = lane_index() ^ distance
        low = min(low, float32_from(from_lane(bits_of(low), other)))
        high = max(high, float32_from(from_lane(bits_of(high), other)))
        distance = uint32(distance >> 1)
    return low, high


@intrinsic(prefer_literal=True)
def shared_array(_: Any, element: Any, length: Any) -> Any:
    """The pointer to a block's uninitialised array of a constant length, aligned to 16 bytes."""
    if not constants(length):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        item = context.get_data_type(element.dtype)
        kind, name = ir.ArrayType(item, length.literal_value), builder.module.get_unique_name("shared")
        array = ir.GlobalVariable(builder.module, kind, name, addrspace=3)
        array.linkage, array.initializer, array.align = "internal", kind(ir.Undefined), 16
        return builder.addrspacecast(builder.bitcast(array, item.as_pointer(3)), item.as_pointer())

    return types.CPointer(element.dtype)(element, length), generate


@intrinsic
def kept_in_registers(_: Any, pointer: Any) -> Any:
    """The same pointer to global memory, kept in registers: the compiler would redo its sum at every use."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.ptrtoint(args[0], ir.IntType(64))
        kind = ir.FunctionType(address.type, [address.type])
        address = builder.asm(kind, "mov.u64 $0, $1;", "=l,l", [address], False)
        in_global = builder.inttoptr(address, context.get_data_type(pointer.dtype).as_pointer(1))
        return builder.addrspacecast(in_global, args[0].type)

    return pointer(pointer), generate


@helper
def thread_index(threads: int) -> Any:
    """This thread's number in the grid, whose blocks have so many threads."""
    return int64(cuda.blockIdx.x) * threads + cuda.threadIdx.x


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
