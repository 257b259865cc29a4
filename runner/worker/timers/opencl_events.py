"""Device time on an OpenCL queue, between events, without the host's launch cost."""

import functools
from time import perf_counter

import numpy as np
import pyopencl as cl
import torch

from runner.core.case import Timing
from runner.worker import torch_private
from runner.worker.devices.opencl import OpenClDevice, arrays_in
from runner.worker.impls.binding import Work
from runner.worker.timers.base import PROBES, HeldSample, HeldTimer, Sample, TimedCall, calls_in

CALIBRATION_SPINS = 1 << 20


class OpenClEventTimer(HeldTimer):
    device: OpenClDevice
    clock = "events"
    least_hold_s, probe_hold_s, hold_margin = 200e-6, 5e-3, 2

    def admit(self, work: Work) -> None:
        result = work()
        leaves = torch_private.tree_leaves(result)
        if not arrays_in(result) or any(isinstance(leaf, torch.Tensor | np.ndarray) for leaf in leaves):
            raise TypeError("on OpenCL an impl must return pyopencl Arrays, and no tensor or NumPy array")
        if any(array.queue not in (None, self.device.queue) for array in arrays_in(result)):
            raise ValueError("its result is on a queue of its own, and only case.queue is timed")
        # OpenCL's free memory cannot be poisoned, and a new buffer may happen to hold the right answer.
        self.device.poison_output(result)

    def prepare(self, call: TimedCall) -> list[str]:
        begun = perf_counter()
        call.work()
        host_s = perf_counter() - begun
        self.device.synchronize()
        return self._find_hold(call, host_s)[1]

    def work_time(self, call: TimedCall, timing: Timing, cold: bool) -> Sample:
        samples = 1 if timing.iters else calls_in(timing.sample_s, call.call_s + call.hold_s)
        return self._held_calls(call, cold, samples)

    @functools.cached_property
    def _spins_per_s(self) -> float:
        events = [self.device.spin(CALIBRATION_SPINS) for _ in range(PROBES)]
        self.device.synchronize()
        return CALIBRATION_SPINS / float(min(one.profile.end - one.profile.start for one in events) / 1e9)

    def _device_time(self, call: TimedCall, cold: bool) -> HeldSample:
        """A spinning kernel holds the queue, where a user event would deadlock an impl that waits."""
        turns = int(call.hold_s * self._spins_per_s)
        if cold:
            self.device.flush_cache()
        hold = self.device.spin(turns)
        begun = perf_counter()
        start = cl.enqueue_marker(self.device.queue)
        result = call.work()
        end = cl.enqueue_marker(self.device.queue)
        self.device.queue.flush()
        hidden = hold.command_execution_status != cl.command_execution_status.COMPLETE
        host_s = perf_counter() - begun
        self.device.synchronize()
        return HeldSample((end.profile.end - start.profile.end) / 1e9, result, host_s, hidden)
