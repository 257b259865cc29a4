import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from ops.backend import cpu
from ops.backend.codegen.floats import exp, narrow, widen
from ops.backend.layout import Definition, Pointer, record


class Task(NamedTuple):
    source: Pointer
    target: Pointer
    size: int


@cpu.kernel
def _map(source, target, exponential):
    def body(task, part, parts):
        for i in range(task.size):
            value = widen(task.source[i])
            task.target[i] = narrow(exp(value) if exponential else value, task.target)

    return Definition(body, [record(Task, source=source, target=target)])


def mapped(source, dtype, exponential=False):
    target = torch.empty_like(source, dtype=dtype)
    _map(source.dtype, dtype, exponential)(1, source.data_ptr(), target.data_ptr(), len(source))
    return target


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_conversions_match_torch_on_every_value_and_every_tie(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    torch.testing.assert_close(mapped(every, torch.float32), every.float(), rtol=0, atol=0, equal_nan=True)

    ties = ((every[1:].double() + every[:-1].double()) / 2).float()
    ties = torch.cat([ties, torch.tensor([65520.0, 1e38, 1e-30])])
    singles = torch.cat([every.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)])
    torch.testing.assert_close(mapped(singles, dtype), singles.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dtype", "low", "high"), [(torch.float32, -86, 88.7), (torch.float64, -707, 709.7)])
def test_exp_is_within_one_unit_in_the_last_place(dtype, low, high):
    x = torch.linspace(low, high, 200_001, dtype=dtype)
    expected = x.double().exp().to(dtype)
    assert ((mapped(x, dtype, True) - expected).abs() <= expected.nextafter(expected * 2) - expected).all()
    special = mapped(torch.tensor([high + 0.1, torch.inf, 0, torch.nan], dtype=dtype), dtype, True)
    assert str(special.tolist()) == "[inf, inf, 1.0, nan]"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
def test_a_processor_without_f16c_or_fma_gets_the_same():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        Path(__file__).with_name("test_vectors.py"),
        "-k",
        "not processor",
    ]
    env = os.environ | {"NUMBA_CPU_NAME": "generic"}
    done = subprocess.run(command, cwd=Path(__file__).parents[3], env=env, capture_output=True, text=True)
    assert "9 passed" in done.stdout, done.stdout
