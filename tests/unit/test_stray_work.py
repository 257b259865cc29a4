"""When a GPU's timer says that an impl works on another stream, from scripted waits in microseconds."""

import itertools
from types import SimpleNamespace

import pytest

from runner.worker.timers.base import TimedCall
from runner.worker.timers.cuda_events import CudaEventTimer


class ScriptedTimer(CudaEventTimer):
    def __init__(self, at_once=(), after_a_pause=(), shared=False):
        self.waits = itertools.cycle(at_once), itertools.cycle(after_a_pause)
        self.device = SimpleNamespace(is_shared=lambda: shared)

    def _wait_after_the_stream(self, call, pause_s):
        return next(self.waits[pause_s > 0]) / 1e6

    def back_to_back(self, call, calls):
        return 500e-6


CALL = TimedCall(work=None, call_s=50e-6, hold_s=100e-6)


@pytest.mark.parametrize(
    ("at_once", "after_a_pause", "found"),
    [
        pytest.param([15], [], False, id="idle"),
        pytest.param([90, 65], [65], False, id="idle_but_slow_to_answer"),
        pytest.param([900, 900, 15], [], False, id="a_host_that_was_held_up"),
        pytest.param([230], [20], True, id="busy"),
        pytest.param([700], [2500, 20], True, id="busy_beside_another_process"),
    ],
)
def test_work_that_outlasts_the_callers_stream(at_once, after_a_pause, found):
    assert ScriptedTimer(at_once, after_a_pause)._leaves_work_behind(CALL) == found


@pytest.mark.parametrize("shared", [False, True])
def test_unexplained_time_is_not_blamed_on_an_impl_that_shares_the_gpu(shared):
    assert ScriptedTimer(shared=shared)._works_during_the_hold(CALL, [(5e-6, 10e-6, True)]) != shared
