"""Pointer intrinsics for CPU and CUDA kernels."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ops.backend.codegen.raw import constants
from ops.backend.layout import FLOAT16_BITS


@intrinsic(prefer_literal=True)
def local_array(_: Any, element: Any, length: Any) -> Any:
    """A thread's own uninitialised array of a constant length, whose type is a Numba type or a pointer's.

    The compiler knows that it aliases nothing. On CUDA it lives in registers if every index is a constant
    once loops are unrolled. Do not return it from the function that made it.
    """
    if not constants(length):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_data_type(element.dtype), size=length.literal_value)

    return types.CPointer(element.dtype)(element, length), generate


@intrinsic
def advance(_: Any, pointer: Any, elements: Any) -> Any:
    """The pointer to `pointer[elements]`."""
    return pointer(pointer, types.int64), lambda context, builder, signature, args: builder.gep(
        args[0], [args[1]]
    )


@intrinsic(prefer_literal=True)
def array_like(_: Any, value: Any, length: Any) -> Any:
    """A `local_array` of the type of `value`, which fills its first place."""
    if not constants(length):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = cgutils.alloca_once(builder, args[0].type, size=length.literal_value)
        builder.store(args[0], array)
        return array

    return types.CPointer(value)(value, length), generate


@intrinsic
def as_halves(_: Any, pointer: Any) -> Any:
    return _cast(FLOAT16_BITS, pointer)


@intrinsic
def cast_like(_: Any, pointer: Any, like: Any) -> Any:
    return _cast(like.dtype, pointer, like)


def _cast(element: Any, *given: Any) -> Any:
    kind = types.CPointer(element)
    return kind(*given), lambda context, builder, signature, args: builder.bitcast(
        args[0], context.get_value_type(kind)
    )


@intrinsic
def add_atomically(_: Any, pointer: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.atomic_rmw("add", args[0], args[1], "monotonic")

    return types.void(pointer, pointer.dtype), generate
