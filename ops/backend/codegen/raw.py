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
        return load_global(builder, "nc", builder.gep(args[0], [args[1]]), bits, builder.zext(args[3], _I32))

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
        return load_global(builder, "cs", builder.gep(args[0], [args[1]]), bits)

    return raw_type(bits)(pointer, types.int64, count), generate


def load_global(builder: Any, hint: str, address: Any, bits: int, wanted: Any = None) -> Any:
    """Generates one load on CUDA, of 16 to 128 bits. With `wanted`, an int32, it gives zero if that is."""
    word, letter, words, suffix, registers = _registers(bits)
    given = [builder.ptrtoint(address, ir.IntType(64)), *([] if wanted is None else [wanted])]
    code = f"ld.global.{hint}{suffix} {registers}, [${words}];"
    if wanted is not None:
        zeros = " ".join(f"mov.u{word.width} ${place}, 0;" for place in range(words))
        code = f"{{ .reg .pred p; setp.ne.u32 p, ${words + 1}, 0; {zeros} @p {code} }}"
    kind = ir.FunctionType(
        ir.LiteralStructType([word] * words) if words > 1 else word, [one.type for one in given]
    )
    loaded = builder.asm(kind, code, ",".join([*[f"={letter}"] * words, *"lr"[: len(given)]]), given, True)
    if words == 1:
        return loaded
    return builder.bitcast(joined(builder, cgutils.unpack_tuple(builder, loaded, words)), ir.IntType(bits))


def store_global(builder: Any, address: Any, raw: Any, wanted: Any = None) -> None:
    """Generates one store on CUDA, under the terms of `load_global`."""
    word, letter, words, suffix, registers = _registers(raw.type.width)
    given = lanes_of(builder, builder.bitcast(raw, ir.VectorType(word, words))) if words > 1 else [raw]
    given += [builder.ptrtoint(address, ir.IntType(64)), *([] if wanted is None else [wanted])]
    code = f"st.global{suffix} [${words}], {registers};"
    if wanted is not None:
        code = f"{{ .reg .pred p; setp.ne.u32 p, ${words + 1}, 0; @p {code} }}"
    constraints = ",".join((letter * words + "lr")[: len(given)])
    builder.asm(ir.FunctionType(ir.VoidType(), [one.type for one in given]), code, constraints, given, True)


def _registers(bits: int) -> tuple[Any, str, int, str, str]:
    """The type, constraint and number of those that hold `bits`, the opcode's suffix, and the operand."""
    if bits <= 32:
        return ir.IntType(bits), "r" if bits == 32 else "h", 1, f".u{bits}", "$0"
    words = bits // 32
    return _I32, "r", words, f".v{words}.u32", f"{{{', '.join(f'${place}' for place in range(words))}}}"


def lanes_of(builder: Any, vector: Any) -> list[Any]:
    return [builder.extract_element(vector, _I32(place)) for place in range(vector.type.count)]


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
