"""A converted weight as one tensor of bytes, which any file of tensors can hold.

It is the length of a JSON header in 8 bytes, the header, each part from a multiple of `ALIGNMENT` on, and a
CRC-32 of all that in 4 bytes. Numbers are little-endian.
"""

import json
import math
import zlib

import torch
from torch import Tensor

from ops.sparsity.linear.formats import FORMATS
from ops.sparsity.linear.stored import Stored, damaged
from ops.sparsity.linear.weight import SparseWeight, check_sizes

FORMAT_VERSION = 1
ALIGNMENT = 64
_DTYPES = {str(one): one for one in vars(torch).values() if isinstance(one, torch.dtype)}


def packed(weight: SparseWeight) -> Tensor:
    """On the CPU."""
    kind, shape, dtype, size, parts = weight.stored
    header = {
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "shape": shape,
        "dtype": str(dtype),
        "size": size,
    }
    header |= {"transposed": weight.is_transposed, "parts": [(str(one.dtype), one.shape) for one in parts]}
    text = json.dumps(header).encode()
    content = bytearray(len(text).to_bytes(8, "little") + text)
    for part in parts:
        content += bytes(-len(content) % ALIGNMENT) + bytes_of(part)
    content += zlib.crc32(content).to_bytes(4, "little")
    return torch.frombuffer(content, dtype=torch.uint8)


def unpacked(content: Tensor, device: torch.device) -> SparseWeight:
    """Raises `ValueError` for one that is damaged."""
    if content.dtype != torch.uint8 or content.ndim != 1:
        raise damaged(f"it is a {content.dtype} of {list(content.shape)}, not bytes")
    data = bytes_of(content := content.cpu())
    if len(data) < 12 or zlib.crc32(data[:-4]) != int.from_bytes(data[-4:], "little"):
        raise damaged("its checksum does not match")
    try:
        header = json.loads(bytes(data[8 : (end := 8 + int.from_bytes(data[:8], "little"))]))
        require_known(header["format_version"])
        parts = []
        for name, shape in header["parts"]:
            start = end + -end % ALIGNMENT
            end = start + math.prod(shape) * _DTYPES[name].itemsize
            parts.append(content[start:end].clone().view(_DTYPES[name]).view(shape))
        rows, cols = header["shape"]
        stored = Stored(header["kind"], (rows, cols), _DTYPES[header["dtype"]], header["size"], tuple(parts))
        check_sizes(weight := SparseWeight(stored, is_transposed=bool(header["transposed"])))
    except (KeyError, IndexError, TypeError, RuntimeError, json.JSONDecodeError) as error:
        raise damaged(f"its header does not describe it ({error})") from None
    FORMATS[stored.kind].check(stored)
    return weight.like(stored._replace(parts=tuple(part.to(device) for part in parts)))


def require_known(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"it has format {version}, and this opsweep reads up to {FORMAT_VERSION}; upgrade it"
        )


def bytes_of(tensor: Tensor) -> memoryview:
    return memoryview(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
