"""Straight-line code for CPU and CUDA kernels, written as plain Python that runs while a kernel compiles.

A `staged` function gets a `Scalar` for each integer and a `Memory` for each pointer, and each operation on
those adds instructions to the kernel. Its own loops, lists and tests on constants leave no trace, so a tile
of any size is unrolled and lives in registers, which Numba's loops leave to the compiler's mood.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ops.backend.codegen.floats import exponential, on_cuda, real_function
from ops.backend.codegen.loops import prefetch_at
from ops.backend.codegen.raw import joined, lanes_of, load_global, store_global
from ops.backend.codegen.vectors import decoded, encoded_quickly
from ops.backend.layout import FLOAT16_BITS

_I32, _I64 = ir.IntType(32), ir.IntType(64)

# The elements by which a CPU's access may be moved after its condition is applied.
MOST_OFFSET = 256

Integer: TypeAlias = "Scalar | int"
Condition: TypeAlias = "Scalar | bool"


def staged(function: Callable[..., None]) -> Any:
    """Makes `function(a, b)` callable in a kernel as `function((a, b))`."""

    @intrinsic
    def call(_: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            function(*_staged_value(context, builder, arguments, args[0]))

        return types.void(arguments), generate

    return call


def _staged_value(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        pairs = zip(kind, cgutils.unpack_tuple(builder, value, len(kind)), strict=True)
        members = [_staged_value(context, builder, *pair) for pair in pairs]
        return kind.instance_class(*members) if isinstance(kind, types.BaseNamedTuple) else members
    if isinstance(kind, types.CPointer):
        return Memory(context, builder, kind.dtype, value)
    return Scalar(builder, context.cast(builder, value, kind, types.int64))


@dataclass(frozen=True)
class Scalar:
    """A signed integer, or a condition. Arithmetic has the width of the wider operand."""

    builder: Any
    value: Any

    def __add__(self, other: Integer) -> "Scalar":
        return self._with(self.builder.add, other)

    def __sub__(self, other: Integer) -> "Scalar":
        return self._with(self.builder.sub, other)

    def __mul__(self, other: Integer) -> "Scalar":
        return self._with(self.builder.mul, other)

    def __floordiv__(self, other: Integer) -> "Scalar":
        """Neither may be negative."""
        return self._with(self.builder.udiv, other)

    def __and__(self, other: "Scalar") -> "Scalar":
        return self._with(self.builder.and_, other)

    def __bool__(self) -> bool:
        raise TypeError("this value is not known until the kernel runs")

    def within(self, size: Integer) -> "Scalar":
        """Whether it is from 0 to `size - 1`."""
        return self._with(lambda a, b: self.builder.icmp_unsigned("<", a, b), size)

    def at_most(self, limit: Integer) -> "Scalar":
        return self._with(lambda a, b: self.builder.select(self.builder.icmp_signed("<", a, b), a, b), limit)

    def nonzero(self) -> "Scalar":
        return self._with(lambda a, b: self.builder.icmp_unsigned("!=", a, b), 0)

    def short(self) -> "Scalar":
        """The same in 32 bits on CUDA, where 64 take two registers and two instructions."""
        return Scalar(self.builder, self.builder.trunc(self.value, _I32)) if on_cuda(self.builder) else self

    def steps(self) -> Iterator["Scalar"]:
        """A `range` that stays a loop in the kernel. No value made in its body may be used after it."""
        with cgutils.for_range(self.builder, self.value, intp=self.value.type) as loop:
            yield Scalar(self.builder, loop.index)

    def branches(self) -> Iterator[bool]:
        """An `if` and its `else` in the kernel, as two turns of a loop. The same holds as for `steps`."""
        with self.builder.if_else(self.value) as blocks:
            for holds, block in zip((True, False), blocks, strict=True):
                with block:
                    yield holds

    def folded(
        self, step: Callable[["Scalar", list["Reals"]], list["Reals"]], start: list["Reals"]
    ) -> list["Reals"]:
        """A loop of so many `steps` that carries values from each to the next."""
        builder = self.builder
        slots = [[cgutils.alloca_once_value(builder, part) for part in one.parts] for one in start]

        def carried() -> list[Reals]:
            return [Reals(builder, [builder.load(slot) for slot in own]) for own in slots]

        for index in self.steps():
            for own, value in zip(slots, step(index, carried()), strict=True):
                for slot, part in zip(own, value.parts, strict=True):
                    builder.store(part, slot)
        return carried()

    def _with(self, operation: Callable[[Any, Any], Any], other: Integer) -> "Scalar":
        values = self.value, other.value if isinstance(other, Scalar) else self.value.type(other)
        widest = ir.IntType(max(value.type.width for value in values))
        return Scalar(self.builder, operation(*(self.builder.sext(value, widest) for value in values)))


@dataclass(frozen=True)
class Reals:
    """Lanes of float32, or of float64: one SIMD register on the CPU, and a thread's own scalars on CUDA."""

    builder: Any
    parts: Sequence[Any]

    @staticmethod
    def join(pieces: Sequence["Reals"]) -> "Reals":
        return pieces[0]._of([lane for piece in pieces for lane in piece._lanes()])

    def picked(self, places: Sequence[int]) -> "Reals":
        """These of its lanes, in this order."""
        if on_cuda(self.builder):
            return Reals(self.builder, [self.parts[place] for place in places])
        mask = ir.VectorType(_I32, len(places))(list(places))
        return Reals(self.builder, [self.builder.shuffle_vector(self.parts[0], self.parts[0], mask)])

    def mixed(self, other: "Reals", places: Sequence[int]) -> "Reals":
        """On the CPU alone: `picked`, from its lanes and then `other`'s."""
        mask = ir.VectorType(_I32, len(places))(list(places))
        return self._each(lambda a, b: self.builder.shuffle_vector(a, b, mask), other)

    def filled(self, constant: float) -> "Reals":
        return self._each(lambda part: part.type(float(constant)))

    def where(self, condition: Scalar, otherwise: float) -> "Reals":
        return self._each(lambda a, b: self.builder.select(condition.value, a, b), self.filled(otherwise))

    def muladd(self, factor: "Reals", addend: "Reals") -> "Reals":
        """`self * factor + addend`, rounded once."""
        return self._each(lambda *parts: real_function(self.builder, "fma", *parts), factor, addend)

    def at_least(self, floor: "Reals") -> "Reals":
        """NaN stays NaN, as in `at_most`."""
        return self._limited("max", ">", floor)

    def at_most(self, ceiling: "Reals") -> "Reals":
        return self._limited("min", "<", ceiling)

    def exp(self) -> "Reals":
        """On CUDA this is the hardware's estimate, as is `reciprocal`: float32, but for its last bits."""
        if on_cuda(self.builder):
            return (self * self.filled(1 / math.log(2)))._by("ex2.approx.ftz")
        return self._each(lambda part: exponential(self.builder, part))

    def reciprocal(self) -> "Reals":
        if on_cuda(self.builder):
            return self._by("rcp.approx.ftz")
        return self.filled(1)._each(self.builder.fdiv, self)

    def __add__(self, other: "Reals") -> "Reals":
        return self._each(self.builder.fadd, other)

    def __mul__(self, other: "Reals") -> "Reals":
        return self._each(self.builder.fmul, other)

    def bits(self) -> "Integers":
        """On the CPU alone, and of float32."""
        [value] = self.parts
        return Integers(self.builder, self.builder.bitcast(value, ir.VectorType(_I32, value.type.count)))

    def total(self) -> "Reals":
        """On the CPU alone: the sum of its lanes, in one."""
        if (half := self.parts[0].type.count // 2) == 0:
            return self
        return self.picked(range(half))._each(self.builder.fadd, self.picked(range(half, 2 * half))).total()

    def materialize(self) -> None:
        """On the CPU alone: computes it by here, and lets no read move across this point."""
        builder, [value] = self.builder, self.parts
        slot = cgutils.alloca_once(builder, value.type)
        slot.align = 64  # which aligns the stack, and so any spills
        builder.store(value, slot)
        builder.asm(ir.FunctionType(ir.VoidType(), [slot.type]), "", "r,~{memory}", [slot], True)

    def _limited(self, instruction: str, beyond: str, limit: "Reals") -> "Reals":
        builder = self.builder
        if self.parts[0].type == ir.FloatType():  # a scalar, so this is CUDA
            return self._by(f"{instruction}.NaN", limit)
        return self._each(lambda a, b: builder.select(builder.fcmp_ordered(beyond, b, a), b, a), limit)

    def _by(self, instruction: str, *others: "Reals") -> "Reals":
        """One of PTX's, on float32."""
        count = len(others) + 1
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * count)
        code = f"{instruction}.f32 {', '.join(f'${place}' for place in range(count + 1))};"
        return self._each(
            lambda *parts: self.builder.asm(kind, code, "=f" + ",f" * count, parts, False), *others
        )

    def _each(self, operation: Callable[..., Any], *others: "Reals") -> "Reals":
        columns = zip(self.parts, *(other.parts for other in others), strict=True)
        return Reals(self.builder, [operation(*column) for column in columns])

    def _lanes(self) -> Sequence[Any]:
        return self.parts if on_cuda(self.builder) else lanes_of(self.builder, self.parts[0])

    def _of(self, lanes: Sequence[Any]) -> "Reals":
        return Reals(self.builder, lanes if on_cuda(self.builder) else [joined(self.builder, lanes)])


@dataclass(frozen=True)
class Integers:
    """On the CPU alone: lanes of int32."""

    builder: Any
    value: Any

    @staticmethod
    def join(pieces: Sequence["Integers"]) -> "Integers":
        """One piece, or two of one length."""
        builder, count = pieces[0].builder, len(pieces) * pieces[0].value.type.count
        lanes = ir.VectorType(_I32, count)(list(range(count)))
        return Integers(builder, builder.shuffle_vector(pieces[0].value, pieces[-1].value, lanes))

    def __and__(self, other: "Integers | int") -> "Integers":
        return self._with(self.builder.and_, other)

    def __or__(self, other: "Integers") -> "Integers":
        return self._with(self.builder.or_, other)

    def __add__(self, other: int) -> "Integers":
        return self._with(self.builder.add, other)

    def __lshift__(self, count: int) -> "Integers":
        return self._with(self.builder.shl, count)

    def __rshift__(self, count: int) -> "Integers":
        return self._with(self.builder.lshr, count)

    def top(self, bits: int) -> "Integers":
        """So many of its highest bits, as a signed number."""
        return self._with(self.builder.ashr, 32 - bits)

    def choose(self, if_negative: Reals, otherwise: Reals) -> Reals:
        is_negative = self.builder.icmp_signed("<", self.value, self.value.type(0))
        return Reals(self.builder, [self.builder.select(is_negative, *if_negative.parts, *otherwise.parts)])

    def reals(self) -> Reals:
        return Reals(self.builder, [self.builder.sitofp(self.value, self._floats)])

    def as_reals(self) -> Reals:
        """With these bits."""
        return Reals(self.builder, [self.builder.bitcast(self.value, self._floats)])

    def halves(self, context: Any) -> Reals:
        """The two float16 of each lane."""
        return Reals(
            self.builder,
            [decoded(context, self.builder, FLOAT16_BITS, self.value, 2 * self.value.type.count)],
        )

    @property
    def _floats(self) -> Any:
        return ir.VectorType(ir.FloatType(), self.value.type.count)

    def _with(self, operation: Callable[[Any, Any], Any], other: "Integers | int") -> "Integers":
        value = other.value if isinstance(other, Integers) else self.value.type(other)
        return Integers(self.builder, operation(self.value, value))


@dataclass(frozen=True)
class Memory:
    """A pointer to floats. An access is made only `when` its condition holds, and has no branch.

    On CUDA it is of global memory, and of 2 to 16 bytes aligned to their size; and nothing may write what the
    kernel reads.
    """

    context: Any
    builder: Any
    stored: Any
    address: Any

    def __add__(self, elements: Integer) -> "Memory":
        count = elements.value if isinstance(elements, Scalar) else _I64(elements)
        return dataclasses.replace(self, address=self.builder.gep(self.address, [count]))

    def skipping(self, count: int, stride: Scalar) -> "Memory":
        """`self + count * stride`. On CUDA that is one instruction, for a `short` stride."""
        if not (count and on_cuda(self.builder)):
            return self + stride * count
        code = f"mad.wide.s32 $0, $1, {count * self.stored.bitwidth // 8}, $2;"
        given = [stride.value, self.builder.ptrtoint(self.address, _I64)]
        address = self.builder.asm(ir.FunctionType(_I64, [_I32, _I64]), code, "=l,r,l", given, False)
        return dataclasses.replace(self, address=self.builder.inttoptr(address, self.address.type))

    def zeros(self, count: int) -> Reals:
        """Of the type that `read` gives."""
        real = ir.DoubleType() if self.stored.bitwidth == 64 else ir.FloatType()
        parts = [real(0.0)] * count if on_cuda(self.builder) else [ir.VectorType(real, count)(None)]
        return Reals(self.builder, parts)

    def read(self, count: int, when: Condition = True, offset: Integer = 0) -> Reals:
        """What is not read is zero. `offset` is for a CPU's loop, in which `when` then costs nothing."""
        builder, element = self.builder, ir.IntType(self.stored.bitwidth)
        if on_cuda(builder):
            raw = load_global(builder, "nc", self.address, count * self.stored.bitwidth, flag_of(when))
            return Reals(builder, lanes_of(builder, decoded(self.context, builder, self.stored, raw, count)))
        zeros = builder.module.globals.get(name := f"zeros_{count}x{element.width}")
        if not zeros:
            zeros = cgutils.global_constant(
                builder.module, name, ir.ArrayType(element, MOST_OFFSET + count)(None)
            )
            zeros.align = 64
        raw = builder.load(self._or(zeros, when, offset, count), align=element.width // 8)
        return Reals(builder, [decoded(self.context, builder, self.stored, raw, count)])

    def write(self, values: Reals, when: Condition = True, offset: Integer = 0) -> None:
        builder = self.builder
        vector = joined(builder, values.parts) if on_cuda(builder) else values.parts[0]
        raw = encoded_quickly(self.context, builder, self.stored, vector)
        if on_cuda(builder):
            store_global(builder, self.address, raw, flag_of(when))
        else:
            address = self._or(_bin(builder.function, builder), when, offset, vector.type.count)
            builder.store(
                builder.bitcast(raw, address.type.pointee), address, align=self.stored.bitwidth // 8
            )

    def rounded(self, values: Reals) -> Reals:
        """On CUDA alone: what `read` would give after `write`."""
        builder, count = self.builder, len(values.parts)
        raw = encoded_quickly(self.context, builder, self.stored, joined(builder, values.parts))
        return Reals(builder, lanes_of(builder, decoded(self.context, builder, self.stored, raw, count)))

    def integer(self) -> Scalar:
        """Reads one element of a pointer to int64."""
        return Scalar(self.builder, self.builder.load(self.address))

    def integers(self, count: int, bits: int, order: Sequence[int] = ()) -> Integers:
        """On the CPU alone: so many unsigned numbers of so many bits, in this order if one is given."""
        builder, lanes = self.builder, ir.VectorType(_I32, count)
        raw = builder.load(
            builder.bitcast(self.address, ir.VectorType(ir.IntType(bits), count).as_pointer()), align=1
        )
        raw = builder.shuffle_vector(raw, raw, lanes(list(order))) if order else raw
        return Integers(builder, builder.zext(raw, lanes))

    def write_integers(self, words: Integers) -> None:
        self.builder.store(
            words.value, self.builder.bitcast(self.address, words.value.type.as_pointer()), align=1
        )

    def prefetch(self) -> None:
        """On the CPU alone. The address need not be valid."""
        prefetch_at(self.builder, self.address)

    def _or(self, other: Any, when: Condition, offset: Integer, count: int) -> Any:
        builder, address = self.builder, self.address
        if isinstance(when, Scalar):
            address = builder.select(when.value, address, builder.bitcast(other, address.type))
        moved = dataclasses.replace(self, address=address) + offset
        return builder.bitcast(
            moved.address, ir.VectorType(ir.IntType(self.stored.bitwidth), count).as_pointer()
        )


@functools.lru_cache(1)
def _bin(function: Any, builder: Any) -> Any:
    """Where a function's unwanted writes go."""
    slot = cgutils.alloca_once(builder, ir.ArrayType(_I64, 2 * MOST_OFFSET))
    slot.align = 64
    return slot


def flag_of(when: Condition) -> Any:
    return when.builder.zext(when.value, _I32) if isinstance(when, Scalar) else None
