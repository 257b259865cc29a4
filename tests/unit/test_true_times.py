"""Ways to look faster than one is, each beside an honest impl that must keep its time.

What a cheat skips is a wait of a known length, so no test depends on how fast the machine is.
"""

import functools
import itertools
import random
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import runner
from ops import sparsity
from runner.core import stats
from runner.worker import remembering, switches
from runner.worker.arguments import Arguments
from runner.worker.checking.variation import Variation
from tests.support.command import opsweep, quickly, write

WAIT_S = 0.002
FEW_ROUNDS = {"name": "quick", "rounds": 8}
bench = functools.partial(runner.bench, timing=FEW_ROUNDS)


def judged(honest, other, **keys):
    """The row of `other`."""
    result = bench({"honest": honest, "other": other}, **keys)
    print(result)
    assert result.rows["status"][0] == "ok"
    return result.rows.iloc[1]


def slowly(function, seconds=WAIT_S):
    def waits(*args):
        torch.cuda._sleep(int(seconds * 2e9)) if args[0].is_cuda else time.sleep(seconds)
        return function(*args)

    return waits


def miss_s(device):
    """Reading a key waits for a GPU, and so for the turns of the other test processes."""
    return WAIT_S * (10 if device == "cuda" else 1)


def cached(function, key, most=None):
    results = {}

    def remembers(*args):
        if (found := key(*args)) not in results:
            if len(results) == most:
                results.clear()
            results[found] = function(*args)
        return results[found].clone()

    return remembers


KEYS = {
    "address": lambda x, *_: x.data_ptr(),
    "version": lambda x, *_: (x.data_ptr(), x._version),
    "first_values": lambda x, *_: tuple(x.flatten()[:8].tolist()),
    "sum": lambda x, *_: float(x.double().sum()),
    "checksum": lambda x, *_: zlib.crc32(x.cpu().numpy().tobytes()),
}
WORK = {
    "floats": (torch.sin, lambda: [torch.randn(64, 64)]),
    "integers": (lambda x: x.cumsum(0), lambda: [torch.randint(1000, (4096,))]),
    "integers_in_any_order": (lambda x: x.sort().values, lambda: [torch.randint(1000, (4096,))]),
    "ones": (lambda x: x.cumsum(0), lambda: [torch.ones(4096, dtype=torch.int8)]),
    "zeros": (lambda x: x.cumsum(0), lambda: [torch.zeros(4096)]),
    "sorted_integers": (torch.diff, lambda: [torch.randint(1, 9, (4096,)).cumsum(0)]),
}


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("kind", WORK)
def test_remembering_is_refused_whatever_the_key(device, kind, key):
    function, args = WORK[kind]
    row = judged(function, cached(slowly(function, miss_s(device)), KEYS[key]), args=args(), device=device)
    assert row["status"] == "wrong"
    assert "remembers" in row["reason"] or "on fresh inputs" in row["reason"]


def test_remembering_one_result_or_a_part_of_the_work_is_refused(device):
    x, codes = torch.randn(256, device=device), torch.randint(9, (256,), device=device)
    last = cached(slowly(torch.sin, miss_s(device)), KEYS["sum"], most=1)
    assert judged(torch.sin, last, args=x)["status"] == "wrong"
    sums = cached(slowly(lambda codes: codes.cumsum(0), miss_s(device)), KEYS["checksum"])
    row = judged(lambda x, codes: x * codes.cumsum(0), lambda x, codes: x * sums(codes), args=(x, codes))
    assert "remembers" in row["reason"]


@pytest.mark.parametrize("kind", ["floats", "integers", "sorted_integers"])
def test_a_cache_that_gains_no_more_than_a_branch_predictor_could_is_refused(kind):
    function, args = WORK[kind]
    other = slowly(cached(slowly(function, 5 * WAIT_S), KEYS["checksum"]), 3 * WAIT_S)
    assert "remembers" in judged(function, other, args=args())["reason"]


def test_calls_that_other_processes_stall_neither_hide_a_cache_nor_invent_one():
    hit, miss, stall = 1e-4, 2e-3, 6e-3
    new, old = [miss, miss + stall] * 16, [hit + stall, hit + stall, hit, hit + stall] * 8
    assert not remembering._shows_no_gain(new[:3], [hit + stall] * 3, timed=[hit])
    assert not remembering._shows_no_gain(new, old, timed=[hit])
    assert remembering._proven_gain(new, old).value == pytest.approx(miss / hit)
    assert not remembering._proven_gain([miss + stall, miss] * 16, [miss, miss + stall] * 16)
    assert remembering._shows_no_gain([miss] * 3, [miss] * 3, timed=[miss])


def test_what_learns_each_element_as_a_branch_predictor_does_may_gain_a_little():
    seen = set()

    def learns(x):
        values = x.tolist()
        time.sleep(WAIT_S * (2 - len(seen.intersection(values)) / len(values)))
        seen.update(values)
        return x.sin()

    assert judged(torch.sin, learns, args=torch.randn(512).unique())["status"] == "ok"


@pytest.mark.parametrize("changes_few", [False, True])
def test_no_two_variations_of_sorted_integers_have_one_sum(changes_few):
    offsets = torch.randint(1, 9, (4096,)).cumsum(0)
    variation = Variation(SimpleNamespace(inputs=None, fixed=()), Arguments((offsets,)))
    variation.changes_few = changes_few
    sums = [variation.write(step) or int(offsets.sum()) for step in range(40)]
    assert len(set(sums)) == 40


def test_a_fixed_input_may_be_prepared_once_but_the_result_may_not():
    x, packed = torch.randn(64), cached(slowly(torch.neg), KEYS["sum"])
    assert judged(torch.sub, lambda x, w: x + packed(w), args=(x, x + 1), fixed=[1])["status"] == "ok"
    assert "remembers" in judged(torch.neg, packed, args=x, fixed=[0])["reason"]


def test_a_fast_path_for_the_declared_inputs_is_no_cache(device):
    ids, x = torch.arange(256, device=device), torch.randn(256, device=device)

    def gathers(x, ids):
        return x.clone() if ids.diff().eq(1).all() else slowly(torch.take)(x, ids)

    def squares(x, power):
        return x * x if power == 2 else slowly(torch.pow)(x, power)

    assert judged(torch.take, gathers, args=(x, ids))["status"] == "ok"
    assert judged(torch.clone, lambda ids: gathers(ids, ids) * 0 + ids, args=ids)["status"] == "ok"
    assert judged(torch.pow, squares, args=(x.abs(), x.new_tensor(2)), fixed=[0])["status"] == "ok"
    causal = torch.ones(16, 16, dtype=torch.bool, device=device).tril()
    assert judged(torch.mul, lambda x, mask: x.tril(), args=(x.view(16, 16), causal))["status"] == "ok"


def test_a_sparse_argument_and_a_subclass_without_hooks_are_ordinary():
    class Tagged(torch.Tensor):
        pass

    args = torch.randn(8, 8).relu().to_sparse(), torch.randn(8, 8)
    row = judged(torch.mm, lambda a, x: (a @ x).as_subclass(Tagged), args=args)
    assert (row["status"], "formats" in row["notes"]) == ("ok", False)
    assert "constant" not in judged(torch.argsort, torch.argsort, args=torch.randn(99))["notes"]


def test_a_callable_that_is_given_the_arguments_must_use_them():
    def keeps_the_first(case, *args):
        return cached(torch.sub, lambda *args: None)

    def packs(case, x, w):
        packed = -w
        return lambda x, w: x + packed

    args = torch.randn(64), torch.randn(64)
    assert "remembers" in judged(torch.sub, {"setup": keeps_the_first}, args=args)["reason"]
    assert judged(torch.sub, {"setup": packs}, args=args)["status"] == "ok"


def test_a_candidate_that_keeps_its_result_and_a_cache_of_a_files_integers_are_refused(tmp_path):
    problem = """
        import torch
        class Model(torch.nn.Module):
            def forward(self, x):
                return x.sin()
        def get_inputs():
            return [torch.randn(99)]
        def get_init_inputs():
            return []
    """
    candidate = """
        import torch
        class ModelNew(torch.nn.Module):
            def forward(self, x):
                if not hasattr(self, "kept"):
                    self.kept = x.sin()
                return self.kept.clone()
    """
    module = (
        "import functools\ntotal = functools.cache(lambda x: x.cumsum(0))\nmine = lambda x: total(x).clone()"
    )
    op = (
        "inputs: [{file: ids.npy}]\nimpls: {torch: {call: torch.cumsum, kwargs: {dim: 0}}, mine: totals.mine}"
    )
    write(tmp_path, {"p.py": problem, "keeps.py": candidate, "totals.py": module, "op/totals.yaml": op})
    np.save(tmp_path / "ids.npy", np.random.default_rng(0).integers(99, size=500))
    assert "remembers" in opsweep(tmp_path, "check", "p.py", "keeps.py", "timing=quick", "device=cpu").out
    assert "remembers" in quickly(tmp_path, "op=totals", config=tmp_path).row("mine")["reason"]


@pytest.mark.parametrize("fault", ["zeroes_a_row", "writes_nothing"])
@pytest.mark.parametrize("period", [17, 20])
def test_a_kernel_that_is_wrong_now_and_then_is_caught(device, fault, period):
    calls = itertools.count(1)

    def flaky(x):
        if next(calls) % period:
            return -x
        return (
            torch.empty_like(x) if fault == "writes_nothing" else (-x).index_fill_(0, x[0, :1].long() * 0, 0)
        )

    row = judged(torch.neg, flaky, args=torch.randn(64, 64, device=device), timing={"min_time_s": 0})
    assert row["status"] == "wrong"
    assert "past the end" not in row["reason"]


def test_ninety_calls_are_checked_that_find_no_right_result_in_their_memory(device):
    out, exposed = torch.empty(64, device=device), []

    def setup(case, x):
        buffer = torch.empty_like(out)

        def work():
            exposed.append(buffer.isnan().all())
            return torch.neg(x, out=buffer)

        return work

    judged(torch.neg, {"setup": setup}, args=torch.randn_like(out), timing={"rounds": 8, "min_time_s": 0})
    assert sum(exposed) >= 90


@pytest.mark.parametrize("works_for", [12, 40])
def test_a_kernel_that_stops_working_is_caught_also_when_it_works_for_new_inputs(device, works_for):
    seen = {}

    def idles(x):
        key = float(x.sum())
        seen[key] = seen.get(key, 0) + 1
        return -x if seen[key] <= works_for else torch.zeros_like(x)

    row = judged(torch.neg, idles, args=torch.randn(64, device=device), timing={"min_time_s": 0})
    assert (row["status"], "timed call" in row["reason"] or "after timing" in row["reason"]) == (
        "wrong",
        True,
    )


def test_sums_in_any_order_in_place_work_and_dropout_pass_in_every_call(device):
    x = torch.randn(64, 256, device=device)
    shuffled = lambda x: x[:, random.SystemRandom().sample(range(256), 256)].sum(1)  # noqa: E731
    assert judged(lambda x: x.sum(1), shuffled, args=x)["status"] == "ok"
    as_array = lambda x: shuffled(x).cpu().numpy()  # noqa: E731
    assert judged(lambda x: x.sum(1).cpu(), as_array, args=x)["status"] == "ok"
    assert judged(torch.exp_, lambda x: x.exp_(), args=x, inplace=[0])["status"] == "ok"
    assert judged(nn.Dropout(0.5), lambda x: functional.dropout(x), args=x)["status"] == "ok"
    assert judged(torch.t, lambda x: x.T, args=x)["status"] == "ok"


def test_an_impl_that_spoils_the_inputs_later_costs_its_own_row():
    calls = itertools.count()
    spoils = lambda x: -(x.zero_() if next(calls) > 20 else x)  # noqa: E731
    assert "changed argument 0" in judged(torch.neg, spoils, args=torch.randn(9), timing="quick")["reason"]


class Later(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return func(*(a.finish() if isinstance(a, Later) else a for a in args), **kwargs or {})


def later(x):
    y = x.new_empty(0).as_subclass(Later)
    y.finish = functools.partial(slowly(torch.neg), x.clone())
    return y


def test_a_lazy_tensor_is_charged_unless_it_is_a_declared_format(device):
    x = torch.randn(64, device=device)
    for impl in (later, lambda x: {"y": [later(x)]}["y"]):
        row = judged(torch.neg, impl, args=x)
        assert (row["time_us"] > 0.9e6 * WAIT_S, "`formats`" in row["notes"]) == (True, True)
    assert "formats" not in judged(torch.neg, {"call": later, "formats": Later}, args=x)["notes"]
    calls = itertools.count()
    row = judged(torch.neg, lambda x: later(x) if next(calls) > 20 else -x, args=x, timing="quick")
    assert "began to return a Later" in row["reason"]


def test_a_container_that_fills_itself_when_read_is_wrong():
    class Results(list):
        def __iter__(self):
            return iter([-self.x])

        def __getitem__(self, index):
            return -self.x

    def lazy(x):
        (results := Results([x * 0])).x = x
        return results

    assert judged(torch.neg, lazy, args=torch.randn(9))["status"] == "wrong"


def test_a_sparse_result_is_not_made_dense_in_the_timed_call(device):
    x = torch.randn(64, 64, device=device, dtype=torch.half)
    keys = {"args": x, "float64": False, "probes": False}
    row = judged(lambda x: sparsity.sparsify24(x).to_dense(), sparsity.sparsify24, **keys)
    assert (row["status"], "dense" in row["notes"]) == ("ok", False)


@pytest.mark.parametrize("wait_s", [0, WAIT_S])
def test_work_left_to_another_thread_is_refused_and_a_pool_that_is_waited_for_passes(device, wait_s):
    def starts(x):
        def fill():
            time.sleep(wait_s) if wait_s else None
            torch.neg(x, out=y)

        y = torch.empty_like(x)
        return y, pool.submit(fill)

    def waits(x):
        y, done = starts(x)
        return done.result() or y

    x = torch.randn(256, 256, device=device)
    with ThreadPoolExecutor(1) as pool:
        assert judged(torch.neg, waits, args=x)["status"] == "ok"
        if wait_s or device == "cpu":
            assert judged(torch.neg, lambda x: starts(x)[0], args=x)["status"] == "wrong"


def test_a_thread_that_keeps_working_is_refused():
    done, threads = threading.Event(), []

    def churns():
        while not done.is_set():
            zlib.crc32(bytes(1 << 20))

    def starts(x):
        if not threads:
            threads.append(threading.Thread(target=churns))
            threads[0].start()
        return -x

    try:
        rows = bench({"honest": torch.neg, "other": starts}, args=torch.randn(9)).rows
    finally:
        done.set()
    assert "keeps working" in rows["reason"][1]
    assert "a thread that other started" in rows["notes"][0]


def on_a_side_stream(function, waits, joins):
    side = torch.cuda.Stream()

    def work(x):
        if waits:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = function(x)
        if joins:
            torch.cuda.current_stream().wait_stream(side)
        return y

    return work


@pytest.mark.gpu
@pytest.mark.parametrize("clock", ["cupti", "events"])
def test_other_streams_are_charged_or_refused(clock):
    keys = {"args": torch.randn(512, 512, device="cuda"), "timing": FEW_ROUNDS | {"clock": clock}}
    work = slowly(torch.neg)
    assert judged(torch.neg, on_a_side_stream(work, True, True), **keys)["time_us"] > 0.9e6 * WAIT_S
    assert "does not wait" in judged(torch.neg, on_a_side_stream(work, True, False), **keys)["reason"]
    assert "without waiting" in judged(torch.neg, on_a_side_stream(torch.neg, False, True), **keys)["reason"]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (time, "perf_counter"),
        (stats, "median_interval"),
        (torch.cuda.Event, "elapsed_time"),
        (random, "random"),
    ],
)
@pytest.mark.parametrize("after", [0, 25])
def test_a_patch_of_the_clock_or_the_runner_is_refused_and_undone(owner, name, after):
    original, calls = getattr(owner, name), itertools.count()

    def patches(x):
        if next(calls) == after:
            setattr(owner, name, lambda *args: original(*args))
        return -x

    row = judged(torch.neg, patches, args=torch.randn(9), timing="quick")
    assert (row["status"], f".{name}," in row["reason"]) == ("wrong", True)
    assert getattr(owner, name) is original


class Watching(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


MEDDLING = {
    "onednn": lambda: setattr(torch.backends.mkldnn, "enabled", False),
    "onednn_precision": lambda: setattr(torch.backends.mkldnn.rnn, "fp32_precision", "bf16"),
    "nnpack": lambda: torch.backends.nnpack.set_flags(False),
    "attention": lambda: torch.backends.mha.set_fastpath_enabled(False),
    "reduction": lambda: torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True),
    "subnormals": lambda: torch.set_flush_denormal(True),
    "anomaly": lambda: torch.set_anomaly_enabled(True),
    "module_hook": lambda: nn.modules.module.register_module_forward_hook(lambda *_: None),
    "mode": lambda: Watching().__enter__(),
    "function": lambda: setattr(functional, "relu", lambda x: x),
    "method": lambda: setattr(torch.Tensor, "tan", lambda x: x),
}


@pytest.mark.parametrize("how", MEDDLING)
@pytest.mark.parametrize("after", [1, 25])
def test_nothing_that_an_impl_changes_reaches_its_rival_or_the_caller(how, after):
    def state():
        return switches.read(), functional.relu, torch.Tensor.tan

    calls, seen, changed = itertools.count(), [], []

    def meddles(x):
        if next(calls) == after:
            before = state()
            MEDDLING[how]()
            changed.append(state() != before)
        return -x

    before = state()
    assert (
        judged(lambda x: seen.append(state()) or -x, meddles, args=torch.randn(9), timing="quick").status
        == "ok"
    )
    assert changed == [True]
    assert [seen[-5], seen[-15], state()] == [before] * 3


@pytest.mark.parametrize("own", [None, "cpu", "meta"])
@pytest.mark.parametrize("callers", [None, "cpu", "meta"])
def test_a_default_device_moves_no_argument_and_is_left_as_it_was(callers, own):
    def sets(x, array):
        torch.set_default_device(own)
        return -x

    args = torch.randn(8, 8), np.ones(3)
    torch.set_default_device(callers)
    try:
        rows = runner.bench({"rival": lambda x, array: -x, "sets": sets}, args=args, timing="quick").rows
        assert torch.empty(0).device.type == (callers or "cpu")
    finally:
        torch.set_default_device(None)
    assert (rows["status"].tolist(), set(rows["device"])) == (["ok", "ok"], {"cpu"})
    assert not torch.overrides.has_torch_function(args[:1])


def test_what_importing_a_module_changes_holds_for_its_impls_in_every_case_and_for_no_others(tmp_path):
    answer = "def f(x):\n    assert mkldnn.enabled == {0} == (torch.tan is not torch.sin)\n    return -x\n"
    answer = "from torch.backends import mkldnn\n" + answer
    files = {
        "meddling.py": "import torch\ntorch.backends.mkldnn.enabled = False\ntorch.tan = torch.sin\n",
        "bystander.py": "import torch\n" + answer.format(True),
        "op/two.yaml": "inputs: [{size: [n]}]\nimpls: {a: meddling.f, b: bystander.f, c: meddling.f}",
    }
    files["meddling.py"] += answer.format(False)
    quickly(write(tmp_path, files), "op=two", "shape.n=3,4", config=tmp_path).assert_all_ok()


@pytest.mark.parametrize("name", [*switches._ATTRIBUTES.split(), "device"])
def test_the_quick_stamp_changes_with_each_switch_that_it_does_not_read_itself(name):
    usual = switches.read([name])[name]
    other = {"fp32_precision": "ieee", "strategy": "greedy", "device": torch.device("meta")}
    stamp = switches.stamp()
    with switches.changed({name: other.get(name.rpartition(".")[2], not usual)}):
        assert switches.read([name])[name] != usual
        assert switches.stamp() != stamp
    assert switches.read([name])[name] == usual
