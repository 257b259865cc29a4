"""Building blocks for the loops of CPU kernels."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ops.backend.layout import Pointer, helper


@helper
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """The start and stop of one part of `range(count)`."""
    return count * part // parts, count * (part + 1) // parts


@intrinsic
def use_widest_vectors(_: Any) -> Any:
    """Lets the calling function use AVX-512 in full, where LLVM would keep to 256 bits."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        # llvmlite's own `add` refuses attributes that have a value.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')

    return types.void(), generate


@intrinsic
def prefetch(_: Any, pointer: Any, index: Any) -> Any:
    """Starts moving `pointer[index]` into L2. The address need not be valid."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        prefetch_at(builder, builder.gep(args[0], [args[1]]))

    return types.void(pointer, types.int64), generate


def prefetch_at(builder: Any, address: Any) -> None:
    word, address = ir.IntType(32), builder.bitcast(address, cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [address, word(0), word(2), word(1)])  # to read, into L2, as data


@helper
def gather(into: Pointer, table: Pointer, indices: Pointer, count: int) -> None:
    """`into[i] = table[indices[i]]` by scalar loads: microcode slows gather instructions on many CPUs."""
    whole = count & ~3
    for i in range(0, whole, 4):
        for j in range(4):
            into[i + j] = _load(table, indices[i + j])
    for i in range(whole, count):
        into[i] = _load(table, indices[i])


@intrinsic
def _load(_: Any, pointer: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # The vectoriser leaves atomic loads alone, and an unordered one is an ordinary instruction.
        return builder.load_atomic(builder.gep(args[0], [args[1]]), "unordered", pointer.dtype.bitwidth // 8)

    return pointer.dtype(pointer, types.int64), generate
