"""Gives a case the ceilings of its device."""

import contextlib

import torch

from runner.worker.ceilings import Ceilings
from runner.worker.measurement import Measurement, Observer


class Roofline(Observer):
    def __init__(self, ceilings: Ceilings) -> None:
        self._ceilings = ceilings

    def on_finish(self, m: Measurement) -> None:
        dtypes = {m.case.dtype.name: m.op_case.dtype} if any(one.timed.flops for one in m.each()) else {}
        with contextlib.suppress(torch.OutOfMemoryError):  # the rows are still worth having
            m.finished.ceilings = self._ceilings.of(m.timer, m.op_case.threads, dtypes)
