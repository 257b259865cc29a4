"""Leaves a Python caller's process as it was."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from runner.worker.measurement import Measurement, Observer
from runner.worker.service import Worker


class CallersProcess(Observer):
    def __init__(self, worker: Worker) -> None:
        pass

    @contextlib.contextmanager
    def around_case(self, m: Measurement) -> Iterator[None]:
        gpus = [m.op_case.device] * m.device.is_gpu
        with contextlib.ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
            for gpu in gpus:
                stack.callback(_restore_peak, gpu, torch.cuda.max_memory_allocated(gpu))
            stack.callback(m.captured.restore)
            if m.case.backward:
                stack.enter_context(torch.inference_mode(False))  # which also records gradients
            yield


def _restore_peak(gpu: torch.device, peak: int) -> None:
    """torch can only reset its peak, so the old one is reached again for a moment."""
    torch.cuda.reset_peak_memory_stats(gpu)
    torch.cuda.empty_cache()
    with contextlib.suppress(torch.OutOfMemoryError):
        torch.empty(max(peak - torch.cuda.memory_allocated(gpu), 0), dtype=torch.uint8, device=gpu)
    torch.cuda.empty_cache()
