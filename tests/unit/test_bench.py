"""`runner.bench`, in the caller's process."""

import functools
import gc
import json
import random
import threading
import time
import types

import numba
import numpy as np
import pytest
import torch
from torch import nn

import runner
from runner.system import allocator
from runner.worker import switches
from runner.worker.timers.base import Sample
from tests.support.command import opsweep, quickly, write

FEW = {"iters": 8, "warmup": 1}
bench = functools.partial(runner.bench, timing=FEW)
WEIGHT = torch.randn(16, 16)


def statuses(result):
    return dict(zip(result.rows["label"], result.rows["status"], strict=True))


def reason(result, impl):
    return result.rows.set_index("label")["reason"][impl]


def times_a_global(x):
    return x @ WEIGHT


def sleeping(seconds):
    return lambda x: time.sleep(seconds) or -x


@pytest.fixture
def x(device):
    return torch.randn(8, 16, device=device)


def test_the_rows_are_the_commands(tmp_path):
    op = "inputs: [{size: [8, 16]}]\nimpls: {torch: torch.neg, twin: torch.negative, wrong: torch.abs}"
    write(tmp_path, {"op/flip.yaml": op})
    theirs = runner.load(quickly(tmp_path, "op=flip", config=tmp_path).run / "results.csv").drop(
        columns="run"
    )
    impls = {"torch": torch.neg, "twin": lambda x: -x, "wrong": torch.abs}
    ours = runner.bench(impls, args=(torch.randn(8, 16),), timing="quick").rows
    assert ours.dtypes.equals(theirs.dtypes)
    assert ours.isna().equals(theirs.isna())
    same = ["variant", "dtype", "device", "impl", "status", "baseline", "hardware", "max_error"]
    assert ours[same].equals(theirs[same])
    assert json.loads(ours["shape"][0]) == {"arg0": [8, 16]}


def test_any_callable_is_an_impl_and_any_can_be_the_float64_baseline(x):
    layer = nn.Linear(16, 16, bias=False, device=x.device)
    weight = layer.weight.detach().T
    impls = {
        "module": layer,
        "closure": lambda x: x @ weight,
        "partial": functools.partial(torch.mm, mat2=weight),
        "method": layer.forward,
        "kwargs": {"call": torch.mm, "kwargs": {"mat2": weight}},
    }
    for first in impls:
        result = bench({first: impls[first]} | impls | {"wrong": lambda x: x @ weight.T}, args=(x,))
        assert statuses(result) == dict.fromkeys(impls, "ok") | {"wrong": "wrong"}
        assert set(result.rows["device"]) == {x.device.type}


def test_a_function_of_globals_and_a_dotted_path_are_impls():
    bench({"global": times_a_global, "twin": lambda x: x.mm(WEIGHT)}, args=torch.randn(4, 16)).assert_ok()
    bench({"path": "torch.neg", "twin": torch.negative}, args=[torch.randn(4)]).assert_ok()


def test_closures_without_arguments_find_their_dtype_and_device(x):
    half = x.half()
    rows = bench({"a": lambda: half * 2, "b": lambda: half + half}).assert_ok().rows
    assert rows[["dtype", "device"]].values.tolist() == [["half", x.device.type]] * 2
    assert rows["notes"].str.contains("a cached result could pass").all()
    assert (rows["gb_per_s"] * rows["time_us"] * 1e3).tolist() == pytest.approx([2 * half.nbytes] * 2)


def test_the_commands_checks_catch_the_same_faults(x):
    first = functools.cache(lambda: -x)
    impls = {
        "torch": torch.neg,
        "cached": lambda x: first().clone(),
        "mutates": lambda x: x.neg_(),
        "unwritten": torch.empty_like,
        "raises": lambda x: 1 / 0,
        "exits": lambda x: exit(3),
    }
    result = bench(impls, args=(x,))
    assert list(statuses(result).values()) == ["ok", "wrong", "wrong", "wrong", "error", "error"]
    assert "fresh inputs" in reason(result, "cached")
    assert "changed argument 0" in reason(result, "mutates")
    assert "in <lambda>" in result.tracebacks["raises"]


def test_the_op_files_keys_are_keywords(x):
    def scaled(x, factor, block=0):
        return x * factor

    result = bench(
        {
            "a": scaled,
            "tuned": {"call": scaled, "params": {"block": range(2)}},
            "set_up": {"setup": lambda case, x, factor: lambda: x * factor},
            "near": lambda x, factor: x * factor * 1.001,
            "skips": {"call": scaled, "skip": lambda case: "not today"},
        },
        args=(x,), kwargs={"factor": 3}, reference=scaled, rtol=0.01, flops=128, name="scale",
        baseline="near", metrics=lambda case: {"threads": case.threads}, threads=1, seed=3,
    )  # fmt: skip
    rows = result.assert_ok().rows.query("status == 'ok'")
    assert list(rows["label"]) == ["a", "tuned block=0", "tuned block=1", "set_up", "near"]
    assert set(zip(rows["op"], rows["baseline"], rows["metrics"], strict=True)) == {
        ("scale", "near", '{"threads": 1}')
    }
    assert (rows["tflop_per_s"] > 0).all()


def test_inputs_may_be_described_and_swept_as_in_a_file():
    rows = bench(
        {"a": torch.neg}, inputs=[{"size": ["n"]}], shape={"grid": {"n": [2, 3]}}, dtype=[torch.half, "fp32"]
    ).rows
    assert rows[["dtype", "shape", "status"]].values.tolist() == [
        [dtype, f'{{"n": {n}}}', "ok"] for dtype in ("half", "float") for n in (2, 3)
    ]


def test_dtype_and_device_convert_the_arguments(device):
    seen = set()

    def look(x, ids, layer):
        seen.add((x.dtype, ids.dtype, layer.weight.dtype, x.device.type, ids.device.type))
        return layer(x[ids])

    args = torch.randn(4, 4), torch.tensor([1]), nn.Linear(4, 4)
    bench({"a": look}, args=args, dtype="bfloat16", device=device, reference=look).assert_ok()
    assert seen == {(torch.bfloat16, torch.int64, torch.bfloat16, device, device)}
    assert args[2].weight.dtype == torch.float32


def test_copies_keep_strides_offsets_and_aliasing():
    base = torch.randn(6, 6)

    def look(a, b, again, array):
        assert (a.stride(), a.storage_offset()) == ((1, 6), 1)
        assert (again is a, array.flags.f_contiguous) == (True, True)
        assert a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() != base.data_ptr()
        return a + b

    a = base.T[1:]
    args = a, base[1:], a, np.ones((3, 3), order="F")
    bench({"a": look}, args=args, reference=lambda a, b, *_: a + b).assert_ok()


def test_gradients_of_arguments_and_of_parameters_are_checked(x):
    right, frozen = nn.Linear(16, 4, device=x.device), nn.Linear(16, 4, device=x.device)
    frozen.load_state_dict(right.state_dict())
    frozen.bias.register_hook(torch.zeros_like)
    impls = {"right": right, "same": lambda x: x @ right.weight.T + right.bias, "frozen": frozen}
    with torch.inference_mode():
        result = bench(impls, args=(x,), backward=True)
    assert statuses(result) == {"right": "ok", "same": "ok", "frozen": "wrong"}
    assert reason(result, "frozen").startswith("gradient of bias")
    assert right.weight.grad is None

    detached = bench(
        {"a": torch.sin, "b": lambda x: x.detach().sin()}, args=x.requires_grad_(), backward=True
    )
    assert "gradient 0 is None" in reason(detached, "b")


def test_parameters_that_the_reference_lacks_are_noted(x):
    layer = nn.Linear(16, 4, bias=False, device=x.device)
    transposed = layer.weight.detach().T.clone().requires_grad_()
    rows = bench({"a": layer, "b": lambda x: x @ transposed}, args=x, backward=True).assert_ok().rows
    assert rows["notes"].str.contains("gradients are unchecked").tolist() == [False, True]


def test_the_callers_tensors_are_left_as_they_were(x):
    norm, buffer, kept = nn.BatchNorm1d(16, device=x.device), torch.ones_like(x), torch.ones_like(x)
    pending = (leaf := torch.ones_like(x, requires_grad=True)) * x
    before = [tensor.clone() for tensor in (x, buffer, kept, *norm.state_dict().values())]

    class Rebinding(nn.Module):
        def forward(self, x):
            self.total = self.total + 1
            return x

    (rebinding := Rebinding()).register_buffer("total", total := torch.zeros(1))
    bench({"a": lambda x: x.mul_(2)}, args=x, inplace=0).assert_ok()
    bench({"a": norm, "b": lambda x: norm(x)}, args=x).assert_ok()
    bench(
        {"a": lambda x: torch.neg(x, out=buffer), "b": lambda x: buffer.add_(1) / 0, "c": rebinding}, args=x
    )
    bench({"a": lambda x: kept, "b": lambda x: kept.T.T}, args=x).assert_ok()
    bench({"a": lambda x: (loss := (leaf * x).sum()).backward() or loss}, args=x).assert_ok()

    assert all(map(torch.equal, before, (x, buffer, kept, *norm.state_dict().values())))
    assert (rebinding.total is total, leaf.grad) == (True, None)
    pending.sum().backward()  # which fails if `x` has been written to


def process_state(device):
    generators = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])]
    return (
        [state.tolist() for state in generators], random.getstate(), np.random.get_state()[1].tolist(),
        switches.read(), numba.get_num_threads(), gc.isenabled(), threading.active_count(),
    )  # fmt: skip


@pytest.mark.parametrize("ending", [None, RuntimeError, KeyboardInterrupt])
def test_the_callers_process_is_left_as_it_was(x, device, ending, monkeypatch):
    def meddles(x):
        torch.rand(1, device=device), random.random(), np.random.rand()
        torch.set_default_dtype(torch.float64)
        torch.set_num_threads(3)
        torch.set_float32_matmul_precision("medium")
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.mkldnn.enabled = False
        torch.backends.cuda.enable_flash_sdp(False)
        torch.set_grad_enabled(True)
        if ending:
            raise ending
        return -x

    monkeypatch.setattr(allocator, "keep_freed_memory", pytest.fail)
    monkeypatch.setattr(torch.compiler, "reset", pytest.fail)
    numba.get_num_threads()
    with torch.no_grad(), switches.changed({}):
        before = process_state(device)
        if ending is KeyboardInterrupt:
            with pytest.raises(ending):
                bench({"a": torch.neg, "b": meddles}, args=x, threads=1)
        else:
            bench({"a": torch.neg, "b": meddles}, args=x, threads=1)
        assert process_state(device) == before


def test_a_precision_that_was_inherited_stays_so():
    def sets_one(x):
        torch.backends.cuda.matmul.fp32_precision = "ieee"
        return -x

    with switches.changed({"fp32_precision": "tf32"}):
        bench({"a": sets_one}, args=torch.randn(2)).assert_ok()
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        torch.backends.fp32_precision = "ieee"
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"


def test_an_impls_switches_hold_for_all_its_calls_and_for_none_of_its_rivals():
    seen = {"own": set(), "rival": set()}

    def looking(whose):
        return lambda x: seen[whose].add(torch.backends.cuda.flash_sdp_enabled()) or -x

    def setup(case, x):
        torch.backends.cuda.enable_flash_sdp(False)
        return looking("own")

    bench({"rival": looking("rival"), "own": {"setup": setup}}, args=torch.randn(2)).assert_ok()
    assert seen == {"own": {False}, "rival": {True}}


def test_no_file_is_written_and_nothing_is_printed(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPSWEEP_CACHE_DIR", str(tmp_path))
    bench({"a": torch.neg, "b": lambda x: 1 / 0}, args=torch.randn(2), threads=5, flops=2)
    assert (list(tmp_path.iterdir()), *capfd.readouterr()) == ([], "", "")


def test_out_stores_a_run_that_the_command_reads(tmp_path):
    result = bench(
        {"a": torch.neg, "b": lambda x: -x}, args=torch.randn(9), out=tmp_path / "run", profile=True
    )
    assert runner.load(tmp_path / "run").drop(columns="run").equals(result.rows)
    assert "<svg" in (tmp_path / "run" / "report.html").read_text()
    assert len(list(tmp_path.glob("run/traces/*"))) == 2
    assert opsweep(tmp_path, "report", "run").out.rstrip() == str(result)
    assert opsweep(tmp_path, "report", "run/summary.json", "--html", "page.html").code == 0
    opsweep(tmp_path, "compare", "run", "run/summary.json").assert_refused("the same run")
    opsweep(tmp_path, "resume", "run").assert_refused("made by a Python call")
    with pytest.raises(runner.UsageError, match="already holds a run"):
        bench({"a": torch.neg}, args=torch.randn(9), out=tmp_path / "run")


def test_it_shows_as_a_table_and_as_html():
    result = bench({"torch": torch.neg, "<b>": torch.abs}, args=torch.tensor([1.0]))
    assert str(result).splitlines()[0].split()[-3:] == ["torch", "<b>", "roof"]
    assert "[1] wrong: <b>: output[0] is 1" in repr(result)
    html = result._repr_html_()
    assert "<th>torch</th><th>&lt;b&gt;</th>" in html
    assert "wrong: &lt;b&gt;: output[0] is 1" in html


def test_assert_ok_names_each_failure():
    impls = {"torch": torch.neg, "wrong": torch.abs, "raises": lambda x: 1 / 0}
    with pytest.raises(AssertionError, match=r"(?s)wrong: wrong: output.*raises: error: Zero.*Traceback"):
        bench(impls, args=torch.ones(1)).assert_ok()
    with pytest.raises(AssertionError, match="a: skipped: it needs the dtype half"):
        bench({"a": torch.neg}, args=torch.ones(1), needs={"dtypes": "half"}).assert_ok()


@pytest.fixture
def scripted(monkeypatch):
    """Each impl takes the seconds that it returns, in each round times one of `noise`."""

    def run(seconds, noise=(1,), timing=FEW, **more):
        turns = iter(range(10**6))

        def work_time(self, call, timing, cold):
            taken = call.work.func.seconds * (noise[next(turns) % len(noise)] if call.work.func.noisy else 1)
            return Sample(taken, call.work())

        monkeypatch.setattr("runner.worker.timers.wall.WallTimer.work_time", work_time)
        impls = {name: sleeping(0) for name in seconds}
        for name, impl in impls.items():
            impl.seconds, impl.noisy = seconds[name], name == "mine"
        monkeypatch.setattr("runner.worker.ceilings.Ceilings.of", lambda *_: {})
        return bench(impls | more, args=torch.ones(1), timing=timing, reference=torch.neg)

    return run


def test_assert_faster_needs_the_whole_interval_above_the_ratio(scripted):
    scripted({"torch": 2, "mine": 1}).assert_faster("mine", by=1.9).assert_faster("mine")
    scripted({"torch": 1, "mine": 1}).assert_faster("mine", by=0.9)
    for result, by, words in (
        (scripted({"torch": 2, "mine": 1}), 2.1, "not shown to be 2.1x as fast as torch: it read 2.00x"),
        (scripted({"torch": 2, "mine": 1}, noise=(1, 1, 3)), 1.2, "interval of 0.67x to 2.00x"),
        (scripted({"torch": 1.01, "mine": 1}), 1, "it read 1.01x"),
        (scripted({"torch": 9, "mine": 1}, timing={"iters": 3}), 1, "8 rounds are needed"),
        (scripted({"torch": 9}, mine=torch.abs), 1, "mine: wrong"),
        (scripted({"torch": 9, "other": 9, "mine": 1}, torch=torch.abs), 1, "torch: wrong"),
        (scripted({"mine": 1, "torch": 9}), 1, "the first impl is the baseline"),
    ):
        with pytest.raises(AssertionError, match=words):
            result.assert_faster("mine", by=by)
    with pytest.raises(runner.UsageError, match="did you mean 'mine'"):
        result.assert_faster("mien")


@pytest.mark.parametrize(
    ("impls", "keys", "words"),
    [
        ([torch.neg], {}, "name each impl"),
        ({}, {}, "name each impl"),
        ({"a": torch.ones(1)}, {}, "impls.a.call: expected a function"),
        ({"a": {"call": torch.neg, "parms": {}}}, {}, "did you mean 'params'"),
        ({"a": "torch.nge"}, {}, "torch has no 'nge'"),
        ({"a": "troch.neg"}, {}, "no module 'troch'"),
        (None, {"refrence": torch.neg}, "did you mean 'reference'"),
        (None, {"isolated": True}, "did you mean 'isolate'"),
        (None, {"timing": "quik"}, "did you mean 'quick'"),
        (None, {"timing": {"iter": 3}}, "did you mean 'iters'"),
        (None, {"timing": {"iters": 0}}, "timing.iters should be greater than 0"),
        (None, {"threads": 0}, "threads must be"),
        (None, {"rtol": -1}, "rtol: expected a number, 0 or more"),
        (None, {"dtype": "hlaf"}, "did you mean 'half'"),
        (None, {"device": "rocm"}, "not built for ROCm"),
        (None, {"inputs": [{"size": [1]}]}, "not both"),
        (None, {"inplace": [3]}, "there is no argument 3"),
        (None, {"impl": "b"}, "unknown impl 'b'"),
        (None, {"repeats": 2, "isolate": False}, "need fresh workers"),
        (None, {"dump_code": True}, "give `out` too"),
    ],
)
def test_a_mistake_is_named(impls, keys, words):
    with pytest.raises(runner.UsageError, match=words):
        bench({"a": torch.neg} if impls is None else impls, args=torch.ones(1), **keys)


@pytest.mark.parametrize("name", ["_enable_profiler_legacy", "_disable_profiler_legacy"])
def test_a_private_name_that_torch_lacks_costs_one_figure(monkeypatch, name):
    assert bench({"a": torch.neg}, args=torch.ones(64)).rows["peak_bytes"][0] == 256
    monkeypatch.delattr(torch._C._autograd, name)
    rows = bench({"a": torch.neg}, args=torch.ones(64)).assert_ok().rows
    assert (rows["peak_bytes"].isna()[0], rows["time_us"][0] > 0) == (True, True)


@pytest.mark.gpu
def test_a_gpu_without_the_holding_kernel_is_timed_and_says_so(monkeypatch):
    monkeypatch.delattr(torch.cuda, "_sleep")
    rows = bench({"a": torch.neg}, args=torch.ones(64, device="cuda")).assert_ok().rows
    assert "includes host time" in rows["notes"][0]


@pytest.mark.gpu
def test_work_on_a_gpu_that_the_arguments_do_not_show_is_not_timed_on_the_cpu():
    result = bench({"a": lambda x: x.cuda() * 2}, args=torch.ones(4))
    assert "it works on cuda:0" in reason(result, "a")


@pytest.mark.gpu
def test_the_gpus_memory_statistics_are_left_as_they_were():
    x = torch.ones(1 << 20, device="cuda")
    torch.empty(1 << 24, device="cuda")
    gc.collect()
    before = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
    bench({"a": torch.neg}, args=x).assert_ok()
    assert torch.cuda.memory_allocated() == before[0]
    assert torch.cuda.max_memory_allocated() == pytest.approx(before[1], abs=2 << 20)


def test_the_float64_reference_leaves_no_float64_in_the_callers_objects():
    class Remembering(nn.Module):
        def forward(self, x):
            self.last, cache.last = x + 0 * self.last, x * 1
            return self.last

    (module := Remembering()).last, cache = (first := torch.ones(2)), types.SimpleNamespace()
    seen = []
    bench({"a": module, "b": lambda x: seen.append(cache.last.dtype) or x}, args=torch.ones(2), impl=["b"])
    assert module.last is first
    assert set(seen) == {cache.last.dtype} == {torch.float32}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_modules_tensors_are_found():
    norm, x = torch.jit.script(nn.BatchNorm1d(4)), torch.randn(8, 4)
    rows = bench({"eager": nn.BatchNorm1d(4), "scripted": norm}, args=x, backward=True).assert_ok().rows
    assert not rows["notes"].str.contains("unchecked").any()
    assert (norm.num_batches_tracked, norm.running_mean.any()) == (0, False)


def test_an_object_is_judged_by_its_tensors():
    def boxed(f):
        return lambda x: types.SimpleNamespace(layers=[types.SimpleNamespace(keys=f(x), dtype=x.dtype)])

    result = bench({"a": boxed(torch.neg), "b": boxed(torch.abs)}, args=torch.ones(2))
    assert statuses(result) == {"a": "ok", "b": "wrong"}
    assert reason(result, "b").startswith("output layers 0 keys[0] is 1")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_mkldnn,
        lambda x: torch.nested.nested_tensor([x[0], x[1, :2]], layout=torch.jagged),
        lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
    ],
)
def test_tensors_of_other_layouts_are_arguments_and_results(convert):
    x = convert(torch.tensor([[1.0, -2, 0], [3, -4, 5]]))
    assert statuses(bench({"a": torch.relu, "b": torch.clone}, args=x, reference=torch.relu)) == {
        "a": "ok",
        "b": "wrong",
    }


def test_backward_without_a_gradient_blames_no_reference():
    result = bench({"a": torch.neg}, args=torch.ones(1), backward=True)
    assert reason(result, "a") == "ValueError: `backward` needs an input that requires a gradient"


@pytest.mark.parametrize("name", ["results.csv", "summary.json", "report.html", "worker.log"])
def test_a_file_of_the_users_in_out_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(runner.UsageError, match=f"would overwrite .*{name}"):
        bench({"a": torch.neg}, args=torch.ones(1), out=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
