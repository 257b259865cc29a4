"""The two clocks of a GPU: with a simulated one that ticks coarsely, and on a real one."""

import contextlib
import itertools
import math
import random
import statistics
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import runner
from runner.core import stats
from runner.core.case import Timing
from runner.worker.timers import activity
from runner.worker.timers.base import ReadingLost, Sample, TimedCall
from runner.worker.timers.cuda_events import CudaEventTimer
from runner.worker.timers.cupti import CuptiTimer
from tests.support import ROOT


class SimulatedGpu:
    """Its events read whole ticks."""

    def __init__(self, monkeypatch, tick_us):
        gpu, self.now_us = self, 0.0

        class Event:
            def __init__(self, enable_timing):
                pass

            def record(self):
                self.at_us = math.floor(gpu.now_us / tick_us) * tick_us

            def query(self):
                return False

            def elapsed_time(self, end):
                return (end.at_us - self.at_us) / 1e3

        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: self.spend(cycles / 2000))
        device = SimpleNamespace(properties=None, synchronize=lambda: None, is_shared=lambda: False)
        self.timer = CudaEventTimer(device)
        self.timer._random = random.Random(0)

    def spend(self, microseconds):
        self.now_us += microseconds


@pytest.mark.parametrize("tick_us", [0.032, 1.024])
def test_a_difference_of_less_than_a_tick_is_measured(monkeypatch, tick_us):
    gpu = SimulatedGpu(monkeypatch, tick_us)
    monkeypatch.setattr(gpu.timer, "_works_during_the_hold", lambda call, probes: False)
    rounds = []
    for true_us in (5.5, 4.74):
        call = TimedCall(lambda true_us=true_us: gpu.spend(true_us), call_s=10e-6)
        gpu.timer.prepare(call)
        rounds.append([gpu.timer.work_time(call, Timing(), cold=False).seconds * 1e6 for _ in range(60)])
        assert statistics.median(rounds[-1]) == pytest.approx(true_us, rel=0.015)
    assert stats.ratio(*rounds).value == pytest.approx(1.16, abs=0.02)


@pytest.mark.parametrize("shared", [False, True])
def test_work_that_the_events_do_not_explain_ends_the_holding_unless_the_gpu_is_shared(monkeypatch, shared):
    gpu = SimulatedGpu(monkeypatch, 0.032)
    gpu.timer.device.is_shared = lambda: shared
    monkeypatch.setattr(gpu.timer, "back_to_back", lambda call, calls: Sample(1.0, None))
    call = TimedCall(lambda: gpu.spend(5), call_s=1e-3)
    assert bool(gpu.timer.prepare(call)) == call.starts_early == (not shared)


class SimulatedTracer:
    """Its GPU runs each kernel after the last, or with `at_once` beside it."""

    is_pinned = False

    def __init__(self, monkeypatch):
        SimulatedGpu(monkeypatch, 1)
        monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: self.launch(cycles / 2000, "spin_kernel"))
        monkeypatch.setattr(activity, "tracer", lambda: self)
        self.records, self.flushes, self.now_ns = [], 0, 1
        self.timer = CuptiTimer(SimpleNamespace(properties=None, synchronize=lambda: None))
        self.timer.start_clock()

    def launch(self, microseconds, name="kernel", at_once=False):
        start = self.records[-1].start_ns if at_once else self.now_ns
        self.records.append(
            activity.Record(start, start + round(1000 * microseconds), len(self.records), name)
        )
        self.now_ns = max(self.now_ns, self.records[-1].end_ns)

    def flush(self):
        records, self.records, self.flushes = self.records, [], self.flushes + 1
        return records

    def readings(self, *works, rounds=20):
        calls = [TimedCall(work) for work in works]
        for call in calls:
            self.timer.prepare(call)
        self.flushes = 0
        return [self.timer.work_reading(call, Timing(), False)[0] for _ in range(rounds) for call in calls]

    attach = recording = contextlib.nullcontext


def microseconds(readings):
    return [round(reading() * 1e6) for reading in readings]


@pytest.mark.parametrize(("kernels", "flushes"), [(2, 1), (100, 4), (1000, 40)])
def test_records_wait_for_as_many_turns_as_a_buffer_holds_and_reach_their_own(monkeypatch, kernels, flushes):
    gpu, lengths = SimulatedTracer(monkeypatch), itertools.count(-2)
    readings = gpu.readings(
        lambda: gpu.launch(max(next(lengths), 1)), lambda: [gpu.launch(1) for _ in range(kernels)]
    )
    assert microseconds(readings) == [one for length in range(1, 21) for one in (length, kernels)]
    assert gpu.flushes == flushes


def test_an_impl_that_spins_is_read_at_once_and_one_that_begins_to_gets_no_wrong_reading(monkeypatch):
    gpu, calls = SimulatedTracer(monkeypatch), itertools.count()
    readings = gpu.readings(lambda: gpu.launch(3), lambda: (gpu.launch(4), gpu.launch(5, "spin_kernel")))
    assert microseconds(readings) == [3, 9] * 20
    readings = gpu.readings(lambda: (gpu.launch(4), next(calls) == 10 and gpu.launch(5, "spin_kernel")))
    with pytest.raises(ReadingLost):
        microseconds(readings)


def test_work_that_begins_to_start_during_the_hold_never_reads_too_short(monkeypatch):
    gpu, calls = SimulatedTracer(monkeypatch), itertools.count()
    readings = gpu.readings(lambda: (gpu.launch(30, at_once=next(calls) > 5), gpu.launch(1)))
    assert min(microseconds(readings)) == 31


def in_a_fresh_process(script):
    """A profiler that an earlier test has used would keep CUPTI."""
    head = "import torch, runner\nx = torch.randn(999, device='cuda')\n"
    head += "row = lambda f, **keys: runner.bench({'a': f}, args=x, timing='quick', **keys).rows.iloc[0]\n"
    done = subprocess.run([sys.executable, "-c", head + script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.gpu
def test_cupti_counts_kernels_and_leaves_the_profiler_and_the_callers_graphs_working():
    script = """
print(*row(lambda x: (x + 1).sin().cos())[["clock", "kernels"]])
print("host time" in row(lambda x: x.view(3, -1))["notes"])
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    y = x + 1
print(*row(lambda x: graph.replay() or x * 2, probes=False)[["clock", "kernels"]])
print("CUDA graph" in row(torch.neg)["notes"])
graph.replay()
with torch.profiler.profile() as profile:
    print(torch.equal(y, x + 1))
print(any(event.device_type.name == "CUDA" for event in profile.events()))
print((last := row(torch.neg))["clock"], "as a fallback" in last["notes"])
"""
    assert in_a_fresh_process(script) == ["cupti 3", "True", "cupti 2", "True", "True", "True", "events True"]


@pytest.mark.gpu
def test_cases_timed_as_graphs_follow_each_other():
    script = """
for _ in range(3):
    rows = runner.bench({"a": torch.neg}, args=x, timing={"name": "quick", "cuda_graph": True}).rows
    print(*rows.iloc[0][["status", "clock", "kernels"]], "CUDA graph" in rows["notes"][0])
"""
    assert in_a_fresh_process(script) == ["ok cupti 1 False"] * 3


@pytest.mark.gpu
def test_a_kernel_that_is_first_loaded_in_a_later_case_is_traced():
    script = """
for name in ("neg", "sin", "tanh", "erf", "atan", "floor"):
    print(row(getattr(torch, name))["kernels"])
"""
    assert in_a_fresh_process(script) == ["1"] * 6


@pytest.mark.gpu
def test_an_impl_that_spins_now_and_then_is_still_timed():
    script = """
calls = iter(range(10**9))
spinning = lambda x: (next(calls) % 11 or torch.cuda._sleep(10), -x)[1]
print(*row(spinning, reference=torch.neg)[["status", "clock"]])
"""
    assert in_a_fresh_process(script) == ["ok cupti"]


@pytest.mark.gpu
def test_events_can_be_asked_for():
    timing = {"name": "quick", "clock": "events"}
    rows = runner.bench({"a": torch.neg}, args=torch.randn(9, device="cuda"), timing=timing).rows
    assert (rows["clock"][0], "fallback" in rows["notes"][0]) == ("events", False)
