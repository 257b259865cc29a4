"""Floating-point intrinsics that give the same bits on the CPU and on CUDA."""

import math
import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import float32, float64, int32, types, uint32
from numba.core import cgutils
from numba.extending import intrinsic

from ops.backend.layout import BFLOAT16_BITS, FLOAT16_BITS

_I16, _I32, _F32, _F64 = ir.IntType(16), ir.IntType(32), ir.FloatType(), ir.DoubleType()


@intrinsic
def widen(_: Any, stored: Any) -> Any:
    """The value of a stored float: float32 for the 16-bit formats, otherwise itself."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return args[0] if isinstance(stored, types.Float) else widened(context, builder, stored, args[0])

    return (stored if isinstance(stored, types.Float) else float32)(stored), generate


@intrinsic
def narrow(_: Any, value: Any, like: Any) -> Any:
    """Rounds to nearest, ties to even, to what `like` points to. 16-bit formats go by way of float32."""
    stored = like.dtype

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if isinstance(stored, types.Float):
            return context.cast(builder, args[0], value, stored)
        return narrowed(context, builder, stored, context.cast(builder, args[0], value, float32))

    return stored(value, like), generate


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once, in the type of `a`."""
    return a(a, a, a), lambda context, builder, signature, args: real_function(builder, "fma", *args)


@intrinsic
def ceil_within(_: Any, value: Any, most: Any) -> Any:
    """Rounds a float64 up to an int32 from 1 to `most`. NaN gives 1."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if on_cuda(builder):
            # The conversion saturates, and takes NaN to no more than 0.
            code = "{ .reg .s32 n; cvt.rpi.s32.f64 n, $1; max.s32 n, n, 1; min.s32 $0, n, $2; }"
            return builder.asm(ir.FunctionType(_I32, [_F64, _I32]), code, "=r,d,r", args, False)
        value, last = args[0], builder.sitofp(args[1], _F64)
        value = builder.select(builder.fcmp_ordered(">", value, _F64(1)), value, _F64(1))
        value = builder.select(builder.fcmp_ordered("<", value, last), value, last)
        return builder.fptosi(real_function(builder, "ceil", value), _I32)

    return int32(float64, int32), generate


@intrinsic
def inverse_of_one_plus(_: Any, value: Any) -> Any:
    """`1 / (1 + value)` in float64, for a value that is not negative."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x = builder.fadd(_F64(1), context.cast(builder, args[0], value, float64))
        if not on_cuda(builder) or value == float64:
            return builder.fdiv(_F64(1), x)
        # Division branches for a subnormal result, which keeps a thread's divisions from overlapping. A
        # float32 cannot lead to one, and two refinements of the hardware's estimate round as division does.
        minus_x = builder.fsub(_F64(-0.0), x)
        estimate = builder.asm(
            ir.FunctionType(_F64, [_F64]), "rcp.approx.ftz.f64 $0, $1;", "=d,d", [x], False
        )
        error = real_function(builder, "fma", minus_x, estimate, _F64(1))
        estimate = real_function(
            builder, "fma", estimate, real_function(builder, "fma", error, error, error), estimate
        )
        error = real_function(builder, "fma", minus_x, estimate, _F64(1))
        estimate = real_function(builder, "fma", estimate, error, estimate)
        return builder.select(builder.fcmp_ordered("==", args[0], _F32(math.inf)), _F64(0), estimate)

    return float64(value), generate


@intrinsic
def bits_of(_: Any, value: Any) -> Any:
    integer = types.Integer.from_bitwidth(value.bitwidth, signed=False)
    return integer(value), lambda context, builder, signature, args: builder.bitcast(
        args[0], ir.IntType(value.bitwidth)
    )


@intrinsic
def float32_from(_: Any, bits: Any) -> Any:
    return float32(uint32), lambda context, builder, signature, args: builder.bitcast(args[0], _F32)


@intrinsic
def half_from(_: Any, bits: Any) -> Any:
    """The value of the float16 in the low half of `bits`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return widened(context, builder, FLOAT16_BITS, args[0])

    return float32(types.uint16), generate


@intrinsic
def half_bits(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return narrowed(context, builder, FLOAT16_BITS, args[0])

    return types.uint16(float32), generate


@intrinsic
def exp(_: Any, x: Any) -> Any:
    """`e ** x` to one unit in the last place, with no branch or call, so that loops over it vectorise.

    Overflow gives infinity and NaN stays NaN. There is no underflow: arguments under -86 (float32) or
    -707 (float64) count as that limit.
    """
    return x(x), lambda context, builder, signature, args: exponential(builder, args[0])


def exponential(builder: Any, value: Any) -> Any:
    """Generates `exp`, of a vector too."""
    real = value.type
    single = getattr(real, "element", real) == _F32
    word = ir.IntType(32 if single else 64)
    integer = ir.VectorType(word, real.count) if isinstance(real, ir.VectorType) else word
    fraction_bits, bias, degree = (23, 127, 7) if single else (52, 1023, 13)
    low, high = (-86.0, 89.0) if single else (-707.0, 710.0)
    ln2 = float(float32(math.log(2))) if single else math.log(2)
    ln2_rest = math.log(2) - ln2 + 2.3190468138462996e-17  # the last term is ln 2 less its float64

    value = builder.select(builder.fcmp_ordered("<", value, real(low)), real(low), value)
    value = builder.select(builder.fcmp_ordered(">", value, real(high)), real(high), value)

    # value = k * ln 2 + r. Adding `shifter` rounds k to an integer in the sum's lowest bits.
    shifter = real(1.5 * 2**fraction_bits + bias - 1)
    shifted = real_function(builder, "fma", value, real(1 / math.log(2)), shifter)
    k = builder.fsub(shifted, shifter)
    r = real_function(builder, "fma", k, real(-ln2_rest), real_function(builder, "fma", k, real(-ln2), value))

    # The series is doubled and 2^k halved, since 2^k alone may overflow where the product does not.
    series = real(2 / math.factorial(degree))
    for power in reversed(range(degree)):
        series = real_function(builder, "fma", series, r, real(2 / math.factorial(power)))
    scale = builder.shl(builder.bitcast(shifted, integer), integer(fraction_bits))
    return builder.fmul(series, builder.bitcast(scale, real))


def widened(context: Any, builder: Any, stored: Any, bits: Any) -> Any:
    """Generates the float32 of a 16-bit float."""
    if stored == BFLOAT16_BITS:
        return builder.bitcast(builder.shl(builder.zext(bits, _I32), _I32(16)), _F32)
    if on_cuda(builder):
        return builder.asm(ir.FunctionType(_F32, [_I16]), "cvt.f32.f16 $0, $1;", "=f,h", [bits], False)
    if converts_half(context):
        return builder.fpext(builder.bitcast(bits, ir.HalfType()), _F32)
    return _call(context, builder, _from_float16, float32(stored), [bits])


def narrowed(context: Any, builder: Any, stored: Any, single: Any) -> Any:
    """Generates the 16-bit float of a float32."""
    if on_cuda(builder):
        instruction = f"cvt.rn.{'f16' if stored == FLOAT16_BITS else 'bf16'}.f32 $0, $1;"
        return builder.asm(ir.FunctionType(_I16, [_F32]), instruction, "=h,f", [single], False)
    if stored == FLOAT16_BITS and converts_half(context):
        return builder.bitcast(builder.fptrunc(single, ir.HalfType()), _I16)
    in_software = _to_float16 if stored == FLOAT16_BITS else _to_bfloat16
    return _call(context, builder, in_software, types.uint16(float32), [single])


def real_function(builder: Any, name: str, *args: Any) -> Any:
    real = args[0].type
    kind = ir.FunctionType(real, [real] * len(args))
    vector = isinstance(real, ir.VectorType)
    suffix = f"v{real.count}{real.element.intrinsic_name}" if vector else real.intrinsic_name
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.{suffix}")
    return builder.call(function, args)


def _call(context: Any, builder: Any, function: Callable[..., Any], signature: Any, args: Any) -> Any:
    return context.compile_internal(builder, function, signature, args)


def on_cuda(builder: Any) -> bool:
    return bool(builder.module.triple.startswith("nvptx"))


def cpu_has(context: Any, feature: str) -> bool:
    return f"+{feature}" in context.codegen().magic_tuple()[2].split(",")


def converts_half(context: Any) -> bool:
    """Without the instructions LLVM calls a library function that is not there, and the process dies."""
    return cpu_has(context, "f16c") or platform.machine() in ("aarch64", "arm64")


def _to_bfloat16(value: float) -> Any:
    bits = bits_of(value)
    rounded = uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return int32(rounded) if value == value else int32(0x7FC0)


def _from_float16(bits: int) -> Any:
    size = int32(bits) & 0x7FFF
    if size < 0x400:
        value = float32(size) * float32(2.0**-24)
    else:
        exponent_gap = 255 - 31 if size >= 0x7C00 else 127 - 15
        value = float32_from((size << 13) + (exponent_gap << 23))
    return -value if int32(bits) & 0x8000 else value


def _to_float16(value: float) -> Any:
    sign, size = (int32(bits_of(value)) >> 16) & 0x8000, abs(value)
    bits = int32(bits_of(size))
    if size < 2.0**-14:
        # The last place of 0.5 in float32 is the spacing of float16's subnormal numbers.
        return sign | (int32(bits_of(size + float32(0.5))) & 0x7FF)
    if size < 65520.0:
        return sign | ((bits - ((127 - 15) << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13)
    return sign | (0x7C00 if size == size else 0x7E00)
