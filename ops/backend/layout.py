"""How a kernel's arguments are typed and packed.

A kernel takes named tuples whose fields are pointers, int64 and float64. The host passes a pointer as its
address, so a call packs plain numbers into 8-byte slots and no dispatcher looks at any tensor.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import torch
from numba import types
from numba.extending import overload, register_jitable

# Inside a kernel, something to index. On the host, an address. In a `Definition`, a Numba type.
Pointer: TypeAlias = Any

# What PTX calls a kernel's tensor maps and its pool of shared memory.
TENSOR_MAP, POOL = "tensor_map_{}", "shared_pool"

# Numba's CPU target has no 16-bit floats. Their bits get types of their own, which `floats` converts.
FLOAT16_BITS = types.Integer("float16_bits", 16, False)
BFLOAT16_BITS = types.Integer("bfloat16_bits", 16, False)

_ELEMENTS = {
    torch.float16: FLOAT16_BITS,
    torch.bfloat16: BFLOAT16_BITS,
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.uint8: types.uint8,
    torch.uint16: types.uint16,
    torch.int32: types.int32,
    torch.int64: types.int64,
}

# Marks a module-level function that CPU and CUDA kernels may both call.
helper = register_jitable(forceinline=True)


def specialised(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `helper` that is compiled for each value of its constant arguments, so that it can pass them on."""
    options = {"forceinline": True}
    overload(function, jit_options=options, strict=False, prefer_literal=True)(lambda *args: function)
    return function


@dataclass(frozen=True)
class Definition:
    """What a kernel's builder returns: the function, and a `record` for each named tuple that it takes."""

    body: Callable[..., None]
    records: Sequence[Any]
    # What `ops.backend.codegen.hopper` needs, and Numba cannot declare.
    tensor_maps: int = 0  # they follow the records
    pool_bytes: int = 0  # of shared memory
    cluster: int = 1  # blocks
    _: KW_ONLY
    starts_early: bool = False  # before the kernel ahead of it has ended, for which it waits itself


def record(fields: Any, **pointers: torch.dtype) -> Any:
    """The Numba type of the NamedTuple class `fields`, given what each of its pointers points to."""
    scalars = {int: types.int64, float: types.float64}
    members = [
        types.CPointer(_ELEMENTS[pointers[name]]) if hint is Pointer else scalars[hint]
        for name, hint in fields.__annotations__.items()
    ]
    return types.NamedTuple(members, fields)


def field_codes(records: Sequence[Any]) -> str:
    """The `struct` codes of the fields of `records`, end to end."""
    return "".join("d" if member == types.float64 else "n" for members in records for member in members)
