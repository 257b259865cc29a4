"""Pointer intrinsics for CPU and CUDA kernels."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic(prefer_literal=True)
def local_array(_: Any, element: Any, length: Any) -> Any:
    """A thread's own uninitialised array of a constant length, whose type is a Numba type or a pointer's.

    The compiler knows that it aliases nothing. On CUDA it lives in registers if every index is a constant
    once loops are unrolled. Do not return it from the function that made it.
    """
    if not isinstance(length, types.IntegerLiteral):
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
