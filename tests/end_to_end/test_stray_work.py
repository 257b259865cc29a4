"""When a GPU's clock says that an impl works on another stream, from scripted waits in microseconds."""

import itertools

import pytest

from runner.worker.clock import Subject
from runner.worker.cuda_clock import CudaClock


class ScriptedClock(CudaClock):
    def __init__(self, at_once=(), after_a_pause=(), shared=False):
        self.waits, self.shared = (itertools.cycle(at_once), itertools.cycle(after_a_pause)), shared

    def _wait_after_the_stream(self, subject, pause_s):
        return next(self.waits[pause_s > 0]) / 1e6

    def back_to_back(self, subject, calls):
        return 500e-6

    def is_shared(self):
        return self.shared


SUBJECT = Subject(work=None, reset=None, call_s=50e-6, hold_s=100e-6)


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
    assert ScriptedClock(at_once, after_a_pause)._leaves_work_behind(SUBJECT) == found


@pytest.mark.parametrize("shared", [False, True])
def test_unexplained_time_is_not_blamed_on_an_impl_that_shares_the_gpu(shared):
    assert ScriptedClock(shared=shared)._works_during_the_hold(SUBJECT, [(5e-6, 10e-6, True)]) != shared
