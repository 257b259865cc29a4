"""Ways to fail that must cost one row and no more."""

import ctypes
import itertools
import os
import sys
import time
from pathlib import Path

import torch

_calls = itertools.count()


def raises(x):
    raise ValueError("no such [bold]luck[/red]\x1b[2J")


def segfaults(x):
    ctypes.string_at(0)


def segfaults_while_timed(x):
    return segfaults(x) if next(_calls) > 20 else -x


def exits(x):
    sys.exit(0)


def exits_at_once(x):
    os._exit(0)


def hangs(x):
    ctypes.PyDLL(None).sleep(1000)  # and keeps the GIL


def runs_out_of_memory(x):
    return x.new_empty(1 << 46)


def prints(x):
    print("chatter")
    os.write(1, b"\x00\xffchatter\n")
    os.write(2, b"chatter\n")
    assert not sys.stdin.read()
    return -x


def compiles_slowly(x):
    import slow_to_load  # noqa: F401

    return -x


def poisons_cuda(x):
    return x[torch.tensor([10**9], device=x.device)].cpu()


def synchronises(x):
    return -x * float(x.new_ones(1))


def strays(case, x):
    stream, big = torch.cuda.Stream(), torch.ones(1 << 26, device=x.device)

    def work():
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            big.mul_(1)
        return -x

    return work


def not_in_float64(x):
    assert x.dtype != torch.float64, "float64 is not supported"
    return -x


def gate(case):
    """Lets a test hold the worker at the case whose `n` is written in a file."""
    if (hold := Path("hold")).exists() and hold.read_text() == str(case.shape.n):
        Path("worker.tmp").write_text(str(os.getpid()))
        Path("worker.tmp").rename("worker")
        ctypes.PyDLL(None).sleep(1000)
    with Path("measured").open("a") as file:
        print(case.shape.n, os.getpid(), file=file)


def dawdles(x):
    time.sleep(float(os.environ.get("DAWDLE_S", "0.002")))
    return -x
