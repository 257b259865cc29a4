import math
from typing import NamedTuple

import pytest
import torch

from ops.backend import cpu
from ops.backend.codegen.raw import read, write
from ops.backend.codegen.vectors import decode, encode, pack, unpack
from ops.backend.layout import Definition, Pointer, record

LANES = 16


class Task(NamedTuple):
    source: Pointer
    target: Pointer
    size: int


@cpu.kernel
def _map(source, target, bits):
    def body(task, part, parts):
        for i in range(0, task.size, LANES):
            values = decode(read(task.source, i, LANES, 1), task.source)
            if bits:
                values = unpack(pack(values, bits), bits)
            write(task.target, i, encode(values, task.target), 1)

    return Definition(body, [record(Task, source=source, target=target)])


def mapped(source, dtype, bits=0):
    target = torch.empty_like(source, dtype=dtype)
    _map(source.dtype, dtype, bits)(1, source.data_ptr(), target.data_ptr(), len(source))
    return target


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_conversions_match_torch_on_every_value_and_every_tie(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    torch.testing.assert_close(mapped(every, torch.float32), every.float(), rtol=0, atol=0, equal_nan=True)
    ties = ((every.roll(1).double() + every.double()) / 2).float()
    torch.testing.assert_close(mapped(ties, dtype), ties.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_codes_round_to_even_and_saturate(bits):
    values = torch.arange(-16, 560) / 2
    values[:4] = torch.tensor([math.nan, -math.inf, -1e30, 4e6])
    assert torch.equal(
        mapped(values, torch.float32, bits), values.nan_to_num(0).round().clamp(0, 2**bits - 1)
    )
