"""A stand-in for CUDA's driver, which launches whatever it has loaded in the emulator."""

import ctypes
import struct

import torch

from ops.backend import cuda
from ops.backend.codegen import cuda_compile
from ops.backend.runtime import driver, torch_private
from tests.support.emulator import CAPABILITY
from tests.support.emulator.machine import Machine, Memory, parse

# The tensors that launches may touch.
memory = Memory()


def install(monkeypatch):
    """Unlike `emulator.install`, this keeps the real loading and launching code."""
    ptx_of, programs, code = {}, {}, cuda_compile.Code

    def remembered(ptx, cubin, resources):
        ptx_of[cubin] = ptx
        return code(ptx, cubin, resources)

    def load(cubin, name, device, pool_bytes):
        programs[len(programs) + 1] = parse(ptx_of[cubin])
        return ctypes.c_void_p(len(programs))

    def launch(config, function, _, extra):
        blocks, _, _, threads = struct.unpack_from("4I", config._obj)
        arguments = ctypes.string_at(extra._obj[1], ctypes.c_size_t.from_address(extra._obj[3]).value)
        Machine(programs[function.value], memory, blocks, threads, arguments).run()
        return 0

    monkeypatch.setattr(cuda_compile, "Code", remembered)
    monkeypatch.setattr(cuda.Kernel, "_load_hook", None)
    monkeypatch.setattr(driver, "load", load)
    monkeypatch.setattr(driver, "launch", lambda: launch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: CAPABILITY)
    monkeypatch.setattr(torch_private, "current_gpu", lambda: 0)
    monkeypatch.setattr(torch_private, "current_stream", lambda device: 0)
