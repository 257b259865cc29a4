"""How a CUDA lane reads and writes a piece: four values of a slice. The bags write their results so too."""

from typing import Any

from numba import int64, uint32

from ops.backend.codegen.raw import read_once, read_part, write, write_part
from ops.backend.codegen.vectors import (
    decode,
    encode,
    first_lanes,
)
from ops.backend.layout import Pointer, helper, specialised
from ops.embeddings.quantize.arithmetic import (
    code_bytes,
    write_trailer,
)

PIECE = 4


def code_alignment(bits: int) -> int:
    """That of every slice's codes and trailer, where all dimensions are multiples of PIECE."""
    return 4 if bits == 8 else 2


@helper
def pieces_in(dim: int) -> Any:
    return uint32(uint32(dim + PIECE - 1) >> 2)


@specialised
def read_piece(floats: Pointer, piece: int, dim: int, alignment: int) -> Any:
    """An alignment of 1 does not even promise that the piece is whole: NaN pads it."""
    at = int64(piece) * PIECE
    if alignment > 1:
        return decode(read_once(floats, at, PIECE), floats)
    return first_lanes(decode(read_part(floats, at, PIECE, dim - at), floats), dim - at)


@specialised
def write_piece(floats: Pointer, piece: int, dim: int, values: Any, alignment: int) -> None:
    at = int64(piece) * PIECE
    if alignment > 1:
        write(floats, at, encode(values, floats), alignment)
    else:
        write_part(floats, at, encode(values, floats), dim - at)


@specialised
def write_codes(packed: Pointer, piece: int, dim: int, codes: Any, bits: int, alignment: int) -> None:
    at = int64(piece) * (bits >> 1)
    if bits == 2:
        write(packed, at, codes, 1)
    elif bits == 8 and alignment == 1:
        write_part(packed, at, codes, dim - at)
    else:
        write(packed, at, codes, alignment)


@specialised
def finish_slice(packed: Pointer, dim: int, trailer: int, bits: int, alignment: int) -> None:
    """Writes what follows the last piece."""
    if bits == 2 and pieces_in(dim) & 1:
        packed[code_bytes(dim, bits) - 1] = 0
    write_trailer(packed, dim, trailer, bits, alignment)
