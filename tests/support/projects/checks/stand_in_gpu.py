"""A small CUDA kernel, and a clock that launches it in the emulator."""

import pytest

from ops.backend import cuda
from runner.worker.devices.cpu import CpuDevice
from tests.support.emulator import scaling as emulated
from tests.support.emulator.stand_in_driver import install


@cuda.kernel(emulated.THREADS)
def scaling(factor):
    return emulated.scaling(factor)


kernel = scaling


def scale(x, factor):
    return emulated.run(kernel(factor).on(0, 1), x)


class Device(CpuDevice):
    def __init__(self, name):
        super().__init__(name)
        install(pytest.MonkeyPatch())
