"""Bit patterns for `staged` functions: unsigned words that never widen, and single PTX instructions."""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

from ops.backend.codegen.raw import joined, lanes_of, load_global, store_global
from ops.backend.codegen.staging import Condition, Memory, Reals, Scalar, flag_of
from ops.backend.codegen.vectors import decoded, encoded

_I32, _F32 = ir.IntType(32), ir.FloatType()

Bits: TypeAlias = "Word | int"


@dataclass(frozen=True)
class Word:
    """The operators work on both devices, at any width. `ptx` and what follows it take 32 bits on CUDA."""

    builder: Any
    value: Any

    @staticmethod
    def of(scalar: Scalar) -> "Word":
        return Word(scalar.builder, scalar.builder.trunc(scalar.value, _I32))

    @staticmethod
    def real(one: Reals) -> "Word":
        """The bits of a single float32."""
        return Word(one.builder, one.builder.bitcast(one.parts[0], _I32))

    def constant(self, bits: int) -> "Word":
        return Word(self.builder, self.value.type(bits % (1 << self.value.type.width)))

    def __and__(self, other: Bits) -> "Word":
        return self._with(self.builder.and_, other)

    def __or__(self, other: Bits) -> "Word":
        return self._with(self.builder.or_, other)

    def __xor__(self, other: Bits) -> "Word":
        return self._with(self.builder.xor, other)

    def __invert__(self) -> "Word":
        return self ^ -1

    def __lshift__(self, other: Bits) -> "Word":
        return self._with(self.builder.shl, other)

    def __rshift__(self, other: Bits) -> "Word":
        return self._with(self.builder.lshr, other)

    def __add__(self, other: Bits) -> "Word":
        return self._with(self.builder.add, other)

    def __sub__(self, other: Bits) -> "Word":
        return self._with(self.builder.sub, other)

    def __floordiv__(self, other: Bits) -> "Word":
        return self._with(self.builder.udiv, other)

    def __mod__(self, other: Bits) -> "Word":
        return self._with(self.builder.urem, other)

    def __mul__(self, other: Bits) -> "Word":
        return self._with(self.builder.mul, other)

    def below(self, other: Bits) -> Scalar:
        return Scalar(self.builder, self.builder.icmp_unsigned("<", self.value, self._operand(other)))

    def long(self) -> Scalar:
        return Scalar(self.builder, self.builder.zext(self.value, ir.IntType(64)))

    def up_to(self, stop: "Word", step: Bits = 1) -> Iterator["Word"]:
        """A `range` from here that stays a loop in the kernel, under the terms of `Scalar.steps`."""
        bounds = self.value, stop.value, self._operand(step)
        with cgutils.for_range_slice(self.builder, *bounds, intp=self.value.type) as (index, _):
            yield Word(self.builder, index)

    def sorted_with(self, other: "Word") -> tuple["Word", "Word"]:
        """The greater, then the lesser."""
        greater = self.builder.icmp_unsigned(">", self.value, other.value)
        return self._chosen(greater, other), other._chosen(greater, self)

    def unless(self, condition: "Word", otherwise: Bits = 0) -> "Word":
        """`otherwise` where `condition` has any bit set."""
        clear = self.builder.icmp_unsigned("==", condition.value, condition.value.type(0))
        return self._chosen(clear, otherwise)

    def ptx(self, opcode: str, *others: "Bits | float") -> "Word":
        """One instruction, of which this is the first source. A float stands for its float32 bits."""
        sources = [self.value, *(self._operand(other) for other in others)]
        code = f"{opcode} {', '.join(f'${place}' for place in range(len(sources) + 1))};"
        kind, constraints = ir.FunctionType(_I32, [_I32] * len(sources)), "=r" + ",r" * len(sources)
        # Lanes must reach a shuffle together, so the compiler may not move one.
        return Word(self.builder, self.builder.asm(kind, code, constraints, sources, "shfl" in opcode))

    def bytes_with(self, other: Bits, selector: Bits) -> "Word":
        """Each nibble of `selector` picks a byte: 0 to 3 of this, 4 to 7 of `other`; plus 8, its top bit."""
        return self.ptx("prmt.b32", other, selector)

    def of_lane(self, lane: "Word") -> "Word":
        """The whole warp must call it."""
        return self.ptx("shfl.sync.idx.b32", lane, 31, -1)

    def widened(self, like: Memory) -> list["Word"]:
        """The float32 bits of its two 16-bit floats."""
        reals = lanes_of(self.builder, decoded(like.context, self.builder, like.stored, self.value, 2))
        return [Word(self.builder, self.builder.bitcast(real, _I32)) for real in reals]

    @staticmethod
    def narrowed(pair: Sequence["Word"], like: Memory) -> "Word":
        reals = joined(like.builder, [like.builder.bitcast(word.value, _F32) for word in pair])
        return Word(like.builder, encoded(like.context, like.builder, like.stored, reals))

    def _chosen(self, condition: Any, otherwise: Bits) -> "Word":
        return self._with(lambda a, b: self.builder.select(condition, a, b), otherwise)

    def _with(self, operation: Callable[[Any, Any], Any], other: Bits) -> "Word":
        return Word(self.builder, operation(self.value, self._operand(other)))

    def _operand(self, other: "Bits | float") -> Any:
        if isinstance(other, float):
            return self.constant(float_bits(other)).value
        return (other if isinstance(other, Word) else self.constant(other)).value


def emit(builder: Any, code: str, *sources: Word, results: int = 0) -> list[Word]:
    """PTX that stays where it is put. `$0` and so on are the 32-bit results, and then the sources."""
    values = [source.value for source in sources]
    kinds = [ir.VoidType(), _I32][results] if results < 2 else ir.LiteralStructType([_I32] * results)
    letters = ["=r"] * results + ["l" if value.type.width == 64 else "r" for value in values]
    kind = ir.FunctionType(kinds, [value.type for value in values])
    made = builder.asm(kind, code, ",".join([*letters, "~{memory}"]), values, True)
    return [
        Word(builder, one)
        for one in (cgutils.unpack_tuple(builder, made) if results > 1 else [made] * results)
    ]


def only_if(condition: Scalar) -> Any:
    """A `with` block that becomes a branch in the kernel. No value made in it may be used after it."""
    return condition.builder.if_then(condition.value)


def float_bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


def read_words(memory: Memory, count: int, when: Condition = True) -> list[Word]:
    """On CUDA alone: 1, 2 or 4 words, under the terms of `Memory`."""
    builder = memory.builder
    raw = load_global(builder, "nc", memory.address, 32 * count, flag_of(when))
    return [Word(builder, one) for one in lanes_of(builder, builder.bitcast(raw, ir.VectorType(_I32, count)))]


def write_words(memory: Memory, words: Sequence[Word], when: Condition = True) -> None:
    """On CUDA alone: 1, 2 or 4 words."""
    builder = memory.builder
    raw = builder.bitcast(joined(builder, [word.value for word in words]), ir.IntType(32 * len(words)))
    store_global(builder, memory.address, raw, flag_of(when))
