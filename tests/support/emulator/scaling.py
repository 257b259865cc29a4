"""A small CUDA kernel, for tests of loading and editing under the stand-in driver."""

from typing import NamedTuple

import torch
from numba import cuda, float32

from ops.backend import cuda as backend
from ops.backend.layout import Definition, Pointer, record
from tests.support.emulator.stand_in_driver import memory

THREADS = 32


class Task(NamedTuple):
    x: Pointer
    out: Pointer
    count: int


def scaling(factor, *unused):
    def body(task):
        shared = cuda.shared.array(THREADS, float32)
        i = cuda.threadIdx.x
        if i < task.count:
            shared[i] = task.x[i]
        cuda.syncthreads()
        if i < task.count:
            task.out[i] = shared[i] * factor

    return Definition(body, [record(Task, x=torch.float32, out=torch.float32)])


kernel = backend.kernel(THREADS)(scaling)


def run(launch, x):
    out = torch.empty_like(x)
    for tensor in (x, out):
        memory.allow(tensor, tensor.data_ptr())
    launch(x.data_ptr(), out.data_ptr(), len(x))
    return out
