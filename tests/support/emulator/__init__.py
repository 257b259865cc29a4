"""Runs the PTX of this project's CUDA kernels on CPU tensors, where there is no GPU.

It checks the generated code's results, the bounds and alignment of every access, and that all lanes reach
each shuffle and barrier. It says nothing about speed, races, or what ptxas makes of the PTX.
"""

import functools
import struct

import torch

from ops.backend import cuda as backend
from ops.backend.runtime import driver
from tests.support.emulator import hopper
from tests.support.emulator.machine import Machine, Memory, parse

CAPABILITY = (9, 0)


@functools.cache
def _program(kernel):
    return parse(kernel.code(CAPABILITY).ptx, kernel.pool_bytes)


def install(monkeypatch, multiprocessors=1):
    """Makes every launch an emulated one, and returns the list of the names of the kernels launched."""
    memory, launched, data_ptr = Memory(), [], torch.Tensor.data_ptr

    def recorded_data_ptr(tensor):
        memory.allow(tensor, data_ptr(tensor))
        return data_ptr(tensor)

    def on(kernel, device, blocks, *last_fields):
        def launch(*fields):
            launched.append(kernel.name)
            given = *fields, *last_fields
            arguments = struct.pack("".join(kernel._codes), *given)
            maps = [one for one in given if isinstance(one, bytes)]
            Machine(_program(kernel), memory, blocks, kernel._threads, arguments, maps).run()

        return launch

    monkeypatch.setattr(torch.Tensor, "data_ptr", recorded_data_ptr)
    monkeypatch.setattr(driver, "tensor_map", hopper.tensor_map)
    monkeypatch.setattr(backend.Kernel, "on", on)
    monkeypatch.setattr(backend, "multiprocessors", lambda device: multiprocessors)
    return launched
