"""Several elements of memory at once, as one wide unsigned integer, on the CPU and on CUDA.

Counts and alignments are constants. An alignment, in bytes, is a promise about the address: on CUDA it
decides how wide the instructions are, and a broken one is a fault.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_I32 = ir.IntType(32)


@functools.cache
def raw_type(bits: int) -> Any:
    return (
        types.Integer.from_bitwidth(bits, False) if bits <= 64 else types.Integer(f"raw{bits}", bits, False)
    )


def constants(*kinds: Any) -> bool:
    return all(isinstance(kind, types.IntegerLiteral) for kind in kinds)


@intrinsic(prefer_literal=True)
def read(_: Any, pointer: Any, index: Any, count: Any, alignment: Any) -> Any:
    """`pointer[index : index + count]`."""
    if not constants(count, alignment):
        return None
    bits = count.literal_value * pointer.dtype.bitwidth

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        loaded = builder.load(_address(builder, args, bits), align=alignment.literal_value)
        return builder.bitcast(loaded, ir.IntType(bits))

    return raw_type(bits)(pointer, types.int64, count, alignment), generate


@intrinsic(prefer_literal=True)
def write(_: Any, pointer: Any, index: Any, raw: Any, alignment: Any) -> Any:
    """Stores `raw` from `pointer[index]` on."""
    if not constants(alignment):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = builder.bitcast(args[2], _in_words(raw.bitwidth))
        builder.store(value, _address(builder, args, raw.bitwidth), align=alignment.literal_value)

    return types.void(pointer, types.int64, raw, alignment), generate


@intrinsic
def write_past_caches(_: Any, pointer: Any, index: Any, raw: Any) -> Any:
    """On the CPU alone: a `write`, aligned to 32 bytes, that does not first read the memory that it replaces.

    Call `finish_writes` before another thread may read it.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = builder.bitcast(args[2], _in_words(raw.bitwidth))
        store = builder.store(value, _address(builder, args, raw.bitwidth), align=32)
        store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.void(pointer, types.int64, raw), generate


@intrinsic
def finish_writes(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@intrinsic(prefer_literal=True)
def read_part(_: Any, pointer: Any, index: Any, count: Any, valid: Any) -> Any:
    """Like `read`, an element at a time. Those after the first `valid` are zero, and are not touched."""
    if not constants(count):
        return None
    element, length = ir.IntType(pointer.dtype.bitwidth), count.literal_value

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.bitcast(builder.gep(args[0], [args[1]]), element.as_pointer())
        parts = cgutils.alloca_once_value(builder, ir.VectorType(element, length)(None))
        for place in map(_I32, range(length)):
            with builder.if_then(builder.icmp_signed(">", args[3], place)):
                loaded = builder.load(builder.gep(first, [place]))
                builder.store(builder.insert_element(builder.load(parts), loaded, place), parts)
        return builder.bitcast(builder.load(parts), ir.IntType(element.width * length))

    return raw_type(element.width * length)(pointer, types.int64, count, types.int32), generate


@intrinsic
def write_part(_: Any, pointer: Any, index: Any, raw: Any, valid: Any) -> Any:
    """Like `write`, an element at a time, and no more than `valid` of them."""
    element, length = ir.IntType(pointer.dtype.bitwidth), raw.bitwidth // pointer.dtype.bitwidth

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        first = builder.bitcast(builder.gep(args[0], [args[1]]), element.as_pointer())
        parts = builder.bitcast(args[2], ir.VectorType(element, length))
        for place in map(_I32, range(length)):
            with builder.if_then(builder.icmp_signed(">", args[3], place)):
                builder.store(builder.extract_element(parts, place), builder.gep(first, [place]))

    return types.void(pointer, types.int64, raw, types.int32), generate


@intrinsic(prefer_literal=True)
def read_if(_: Any, pointer: Any, index: Any, count: Any, wanted: Any) -> Any:
    """On CUDA alone: 4, 8 or 16 aligned bytes that nothing writes during the kernel, or zero if not `wanted`.

    It has no branch and stays where it is put, so several of them are in flight together.
    """
    if not constants(count):
        return None
    bits = count.literal_value * pointer.dtype.bitwidth

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load_global(builder, "nc", args[0], args[1], bits, builder.zext(args[3], _I32))

    return raw_type(bits)(pointer, types.int64, count, types.boolean), generate


@intrinsic(prefer_literal=True)
def read_once(_: Any, pointer: Any, index: Any, count: Any) -> Any:
    """On CUDA alone: 4, 8 or 16 aligned bytes that will not be needed again, and so leave the caches first.

    A stream of them replaces itself in L2, where plain reads would push out data that must be written back.
    """
    if not constants(count):
        return None
    bits = count.literal_value * pointer.dtype.bitwidth

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load_global(builder, "cs", args[0], args[1], bits)

    return raw_type(bits)(pointer, types.int64, count), generate


def _load_global(builder: Any, hint: str, pointer: Any, index: Any, bits: int, wanted: Any = None) -> Any:
    words, given = bits // 32, [builder.ptrtoint(builder.gep(pointer, [index]), ir.IntType(64))]
    outputs = [f"${word}" for word in range(words)]
    target = f".v{words}.u32 {{{', '.join(outputs)}}}" if words > 1 else ".u32 $0"
    code, constraints = f"ld.global.{hint}{target}, [${words}];", "=r," * words + "l"
    if wanted is not None:
        zeros = " ".join(f"mov.u32 {output}, 0;" for output in outputs)
        code = f"{{ .reg .pred p; setp.ne.u32 p, ${words + 1}, 0; {zeros} @p {code} }}"
        given, constraints = [*given, wanted], constraints + ",r"
    result = ir.LiteralStructType([_I32] * words) if words > 1 else _I32
    loaded = builder.asm(
        ir.FunctionType(result, [value.type for value in given]), code, constraints, given, True
    )
    if words == 1:
        return loaded
    return builder.bitcast(joined(builder, cgutils.unpack_tuple(builder, loaded, words)), ir.IntType(bits))


def joined(builder: Any, values: Any) -> Any:
    """The LLVM vector of `values`."""
    vector = ir.VectorType(values[0].type, len(values))(ir.Undefined)
    for place, value in enumerate(values):
        vector = builder.insert_element(vector, value, _I32(place))
    return vector


def _in_words(bits: int) -> Any:
    return ir.VectorType(_I32, bits // 32) if bits > 32 else ir.IntType(bits)


def _address(builder: Any, args: Any, bits: int) -> Any:
    return builder.bitcast(builder.gep(args[0], [args[1]]), _in_words(bits).as_pointer())
