"""Short vectors of float32, with the same bits on the CPU and on CUDA.

On the CPU they are SIMD registers, and on CUDA a thread's own scalars. Each operation rounds by itself: no
product is fused into a sum unless `muladd` says so. A scalar operand stands for a vector of it.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import float32, int32, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from ops.backend.codegen.floats import converts_half, cpu_has, narrowed, on_cuda, real_function, widened
from ops.backend.codegen.raw import constants, joined, lanes_of, raw_type
from ops.backend.layout import BFLOAT16_BITS

_I8, _I16, _I32, _F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


@register_model(Vector)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(_F32, kind.lanes))


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, lanes: Any) -> Any:
    if not constants(lanes):
        return None
    count = lanes.literal_value
    return Vector(count)(float32, lanes), lambda context, builder, signature, args: _spread(
        builder, args[0], count
    )


@intrinsic
def decode(_: Any, raw: Any, like: Any) -> Any:
    """The values in `raw`, which holds floats of the kind that `like` points to."""
    lanes = raw.bitwidth // like.dtype.bitwidth
    return Vector(lanes)(raw, like), lambda context, builder, signature, args: decoded(
        context, builder, like.dtype, args[0], lanes
    )


@intrinsic
def encode(_: Any, vector: Any, like: Any) -> Any:
    """The inverse of `decode`. It rounds to nearest, ties to even."""
    kind = raw_type(vector.lanes * like.dtype.bitwidth)
    return kind(vector, like), lambda context, builder, signature, args: encoded(
        context, builder, like.dtype, args[0]
    )


def decoded(context: Any, builder: Any, stored: Any, raw: Any, lanes: int) -> Any:
    """Generates `decode`."""
    if isinstance(stored, types.Float):
        return builder.bitcast(raw, ir.VectorType(context.get_value_type(stored), lanes))
    floats, halves = ir.VectorType(_F32, lanes), builder.bitcast(raw, ir.VectorType(_I16, lanes))
    if on_cuda(builder) or not (stored == BFLOAT16_BITS or converts_half(context)):
        return joined(builder, [widened(context, builder, stored, one) for one in lanes_of(builder, halves)])
    if stored == BFLOAT16_BITS:
        words = builder.zext(halves, ir.VectorType(_I32, lanes))
        return builder.bitcast(builder.shl(words, words.type(16)), floats)
    return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), lanes)), floats)


def encoded(context: Any, builder: Any, stored: Any, values: Any) -> Any:
    """Generates `encode`."""
    result, lanes = values, values.type.count
    if isinstance(stored, types.Float):
        pass
    elif on_cuda(builder) and lanes > 1:
        code = f"cvt.rn.{'bf16' if stored == BFLOAT16_BITS else 'f16'}x2.f32 $0, $2, $1;"
        kind, each = ir.FunctionType(_I32, [_F32] * 2), lanes_of(builder, values)
        pairs = [builder.asm(kind, code, "=r,f,f", each[i : i + 2], False) for i in range(0, lanes, 2)]
        result = joined(builder, pairs)
    elif on_cuda(builder) or not (stored == BFLOAT16_BITS or converts_half(context)):
        result = joined(
            builder, [narrowed(context, builder, stored, one) for one in lanes_of(builder, values)]
        )
    elif stored == BFLOAT16_BITS:
        words = ir.VectorType(_I32, lanes)
        bits = builder.bitcast(values, words)
        odd = builder.and_(builder.lshr(bits, words(16)), words(1))
        rounded = builder.lshr(builder.add(builder.add(bits, odd), words(0x7FFF)), words(16))
        rounded = builder.select(builder.fcmp_ordered("ord", values, values), rounded, words(0x7FC0))
        result = builder.trunc(rounded, ir.VectorType(_I16, lanes))
    else:
        result = builder.fptrunc(values, ir.VectorType(ir.HalfType(), lanes))
    return builder.bitcast(result, ir.IntType(lanes * stored.bitwidth))


def encoded_quickly(context: Any, builder: Any, stored: Any, values: Any) -> Any:
    """`encoded`, by any instruction that the CPU has for bfloat16. That takes sizes under 2^-126 to zero."""
    lanes = values.type.count
    if stored != BFLOAT16_BITS or lanes != 16 or on_cuda(builder) or not cpu_has(context, "avx512bf16"):
        return encoded(context, builder, stored, values)
    kind = ir.FunctionType(ir.VectorType(_I16, lanes), [values.type])
    convert = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512bf16.cvtneps2bf16.512")
    return builder.bitcast(builder.call(convert, [values]), ir.IntType(16 * lanes))


@intrinsic(prefer_literal=True)
def unpack(_: Any, raw: Any, bits: Any) -> Any:
    """The unsigned codes of 8, 4 or 2 bits in `raw`, lowest first."""
    if not constants(bits):
        return None
    width = bits.literal_value
    lanes, each, mask = raw.bitwidth // width, 32 // width, 2**width - 1

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = builder.zext(args[0], _I32) if raw.bitwidth < 32 else args[0]
        words = builder.bitcast(wide, ir.VectorType(_I32, wide.type.width // 32))
        if on_cuda(builder):
            held = lanes_of(builder, words)
            return joined(
                builder, [_code(builder, held[i // each], i % each * width, mask) for i in range(lanes)]
            )
        if width == 4 and not lanes % 16 and cpu_has(context, "avx512vbmi"):
            longs = lanes_of(builder, builder.bitcast(args[0], ir.VectorType(ir.IntType(64), lanes // 16)))
            return joined(
                builder, [lane for one in longs for lane in lanes_of(builder, _nibbles(builder, one))]
            )
        integers = ir.VectorType(_I32, lanes)
        if width == 8:
            codes = builder.zext(builder.bitcast(args[0], ir.VectorType(_I8, lanes)), integers)
        else:
            codes = builder.shuffle_vector(words, words, integers([i // each for i in range(lanes)]))
            codes = builder.lshr(codes, integers([i % each * width for i in range(lanes)]))
            codes = builder.and_(codes, integers(mask))
        return builder.sitofp(codes, ir.VectorType(_F32, lanes))

    return Vector(lanes)(raw, bits), generate


def _nibbles(builder: Any, long: Any) -> Any:
    """With AVX-512: its 16 codes as floats, in two instructions where shifting and converting take four.

    The first puts each code at the bottom of a lane, and the second looks those four bits up in a register.
    """

    def x86(name: str, *operands: Any) -> Any:
        kind = ir.FunctionType(operands[0].type, [one.type for one in operands])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.avx512.{name}.512"), operands
        )

    in_bytes = ir.VectorType(_I8, 64)
    places = x86(
        "pmultishift.qb",
        in_bytes([byte // 4 * 4 for byte in range(64)]),
        builder.bitcast(joined(builder, [long] * 8), in_bytes),
    )
    floats = ir.VectorType(_F32, 16)([float(code) for code in range(16)])
    return x86("permvar.sf", floats, builder.bitcast(places, ir.VectorType(_I32, 16)))


@intrinsic
def unpack_float8(_: Any, raw: Any, exponent_bits: Any, bias: Any) -> Any:
    """The 8-bit floats in `raw`, of a format that has no infinity and no NaN."""
    lanes = raw.bitwidth // 8

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        integers, floats = ir.VectorType(_I32, lanes), ir.VectorType(_F32, lanes)
        codes = builder.zext(builder.bitcast(args[0], ir.VectorType(_I8, lanes)), integers)
        shift = _spread(builder, builder.add(args[1], _I32(16)), lanes)
        offset = _spread(builder, builder.shl(builder.sub(_I32(127), args[2]), _I32(23)), lanes)
        normal = builder.bitcast(
            builder.add(builder.shl(builder.and_(codes, integers(127)), shift), offset), floats
        )
        # A subnormal code was given a leading 1, worth `offset`. Only for such a code is this the smaller.
        above = builder.fsub(normal, builder.bitcast(offset, floats))
        size = _pick("<")(builder, builder.fadd(above, above), normal)
        sign = builder.shl(builder.and_(codes, integers(128)), integers(24))
        return builder.bitcast(builder.or_(builder.bitcast(size, integers), sign), floats)

    return Vector(lanes)(raw, int32, int32), generate


@intrinsic(prefer_literal=True)
def unpack_subnormal(_: Any, raw: Any, bits: Any) -> Any:
    """On CUDA alone: `unpack` in one instruction for each code, which is left where it lies in its 16 bits.

    That makes it a subnormal float, `2^-149` times its `place_values`. A GPU multiplies those at full speed.
    """
    if not constants(bits):
        return None
    width = bits.literal_value
    lanes = raw.bitwidth // width

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = lanes_of(builder, builder.bitcast(args[0], ir.VectorType(_I32, raw.bitwidth // 32)))
        halves = [half for word in words for half in (word, builder.lshr(word, _I32(16)))]
        codes = [
            builder.and_(halves[start // 16], _I32(2**width - 1 << start % 16))
            for start in range(0, raw.bitwidth, width)
        ]
        return builder.bitcast(joined(builder, codes), ir.VectorType(_F32, lanes))

    return Vector(lanes)(raw, bits), generate


@intrinsic(prefer_literal=True)
def place_values(_: Any, lanes: Any, bits: Any, power: Any) -> Any:
    """What the lowest bit of each code is worth within its 16 bits, to the `power` of 1 or -1."""
    if not constants(lanes, bits, power):
        return None
    values = [2.0 ** (i * bits.literal_value % 16 * power.literal_value) for i in range(lanes.literal_value)]
    return Vector(len(values))(lanes, bits, power), lambda *_: ir.VectorType(_F32, len(values))(values)


@intrinsic(prefer_literal=True)
def pack(_: Any, vector: Any, bits: Any) -> Any:
    """The inverse of `unpack`. A value under 2^22 goes to the nearest code, ties to even, and NaN to 0."""
    if not constants(bits):
        return None
    width, lanes = bits.literal_value, vector.lanes
    top, whole = 2**width - 1, ir.IntType(lanes * width)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if on_cuda(builder):
            packed = _I32(0)
            # Both conversions saturate, and the first takes NaN to 0.
            code = (
                "{ .reg .s32 a, b; cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2;"
                f"cvt.pack.sat.u{width}.s32.b32 $0, a, b, $3; }}"
            )
            kind, values = ir.FunctionType(_I32, [_F32, _F32, _I32]), lanes_of(builder, args[0])
            while values:
                packed = builder.asm(kind, code, "=r,f,f,r", [values.pop(), values.pop(), packed], False)
            return builder.trunc(packed, whole)
        codes = _nearest_integers(context, builder, args[0])
        for comparison, limit in ((">", codes.type(0)), ("<", codes.type(top))):
            codes = builder.select(builder.icmp_signed(comparison, codes, limit), codes, limit)
        codes, each = builder.trunc(codes, ir.VectorType(_I8, lanes)), 8 // width
        groups = ir.VectorType(ir.IntType(8 * each), lanes // each)
        codes = builder.bitcast(codes, groups)
        for step in range(each.bit_length() - 1):
            codes = builder.or_(codes, builder.lshr(codes, groups((8 - width) << step)))
        return builder.bitcast(builder.trunc(codes, ir.VectorType(_I8, lanes // each)), whole)

    return raw_type(whole.width)(vector, bits), generate


@intrinsic
def first_lanes(_: Any, vector: Any, count: Any) -> Any:
    """`vector`, with NaN after its first `count` lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        places = ir.VectorType(_I32, vector.lanes)(list(range(vector.lanes)))
        kept = builder.icmp_signed("<", places, _spread(builder, args[1], vector.lanes))
        return builder.select(kept, args[0], args[0].type(math.nan))

    return vector(vector, int32), generate


def _pick(comparison: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


def _apply(builder: Any, instruction: str, on_cpu: Callable[..., Any], *args: Any) -> Any:
    if not on_cuda(builder):
        return on_cpu(builder, *args)
    code = f"{instruction}.f32 {', '.join(f'${place}' for place in range(len(args) + 1))};"
    kind, constraints = ir.FunctionType(_F32, [_F32] * len(args)), "=f" + ",f" * len(args)
    columns = zip(*(lanes_of(builder, arg) for arg in args), strict=True)
    return joined(builder, [builder.asm(kind, code, constraints, list(one), False) for one in columns])


def _lanewise(instruction: str, on_cpu: Callable[..., Any], *kinds: Any) -> Any:
    vector = next(kind for kind in kinds if isinstance(kind, Vector))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = [arg if arg.type != _F32 else _spread(builder, arg, vector.lanes) for arg in args]
        return _apply(builder, instruction, on_cpu, *wide)

    return vector(*(kind if kind == vector else float32 for kind in kinds)), generate


@intrinsic
def plus(_: Any, a: Any, b: Any) -> Any:
    return _lanewise("add.rn", ir.IRBuilder.fadd, a, b)


@intrinsic
def minus(_: Any, a: Any, b: Any) -> Any:
    return _lanewise("sub.rn", ir.IRBuilder.fsub, a, b)


@intrinsic
def times(_: Any, a: Any, b: Any) -> Any:
    return _lanewise("mul.rn", ir.IRBuilder.fmul, a, b)


@intrinsic
def muladd(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once."""
    return _lanewise("fma.rn", lambda builder, *args: real_function(builder, "fma", *args), a, b, c)


@intrinsic
def lesser(_: Any, new: Any, kept: Any) -> Any:
    """NaN in `new` is passed over, and `kept` must have none."""
    return _lanewise("min", _pick("<"), new, kept)


@intrinsic
def greater(_: Any, new: Any, kept: Any) -> Any:
    """NaN in `new` is passed over, and `kept` must have none."""
    return _lanewise("max", _pick(">"), new, kept)


def _across(instruction: str, comparison: str, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        [values] = args
        while (half := values.type.count // 2) > 0:
            masks = (ir.VectorType(_I32, half)(list(range(start, start + half))) for start in (0, half))
            sides = [builder.shuffle_vector(values, values, mask) for mask in masks]
            values = _apply(builder, instruction, _pick(comparison), *sides)
        return builder.extract_element(values, _I32(0))

    return float32(vector), generate


@intrinsic
def least(_: Any, vector: Any) -> Any:
    return _across("min", "<", vector)


@intrinsic
def most(_: Any, vector: Any) -> Any:
    return _across("max", ">", vector)


def _nearest_integers(context: Any, builder: Any, values: Any) -> Any:
    """Right from 0 to 2^22. NaN and lower values give no more than 0."""
    integers = ir.VectorType(_I32, values.type.count)
    if cpu_has(context, "avx"):
        kind, name = (
            ir.FunctionType(integers, [values.type]),
            f"llvm.lrint.v{integers.count}i32.v{integers.count}f32",
        )
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [values])
    # Adding 2^23 leaves the rounded value in the sum's lowest bits.
    sums = builder.fadd(_pick(">")(builder, values, values.type(0.0)), values.type(2.0**23))
    return builder.and_(builder.bitcast(sums, integers), integers(2**23 - 1))


def _code(builder: Any, word: Any, shift: int, mask: int) -> Any:
    """One code as a float. CUDA converts integers at an eighth of the rate of these two instructions."""
    if shift >= 16:
        word, shift = builder.lshr(word, _I32(16)), shift - 16
    # In the fraction of this power of two, the code's lowest bit is worth 1.
    exponent = 23 - shift
    code = f"lop3.b32 $0, $1, {mask << shift}, $2, 0xea;"  # (a & b) | c
    bits = builder.asm(
        ir.FunctionType(_I32, [_I32] * 2), code, "=r,r,r", [word, _I32(127 + exponent << 23)], False
    )
    return builder.fsub(builder.bitcast(bits, _F32), _F32(2.0**exponent))


def _spread(builder: Any, value: Any, lanes: int) -> Any:
    return joined(builder, [value] * lanes)
