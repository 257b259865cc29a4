"""The parts of capturing: described tensors, counted work, the profiler's events, and predictions."""

import json
import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from runner.config import inputs as written
from runner.config.catalog import BUILT_IN, Catalog
from runner.core.step import Callee, Step, StepCase, StepOperator
from runner.report import capture as view
from runner.worker import inputs, operators
from runner.worker.capture import calls, recording
from runner.worker.capture.values import Describer
from runner.worker.op_case import Fields, OpCase
from tests.support.command import quickly, write
from tests.support.stored_runs import HARDWARE, case, stored
from tests.support.stored_runs import report as report

CPU = torch.device("cpu")


def redrawn(tensor):
    entry = Describer(BUILT_IN, with_data=False).field(tensor, "key", CPU)
    parsed = written.parse([json.loads(json.dumps(entry))], "inputs", BUILT_IN, Catalog())
    (drawn,) = inputs.make(parsed, OpCase("op", "default", Fields(), torch.float32, CPU, 1, 1), fresh=False)
    assert (drawn.shape, drawn.stride(), drawn.dtype) == (tensor.shape, tensor.stride(), tensor.dtype)
    return drawn


def test_offsets_keep_their_order_and_their_ends():
    drawn = redrawn(torch.tensor([0, 0, 7, 8, 8, 31], dtype=torch.int32))
    assert drawn.tolist() == [0, 6, 12, 18, 24, 31]
    assert torch.equal(redrawn(positions := torch.arange(9).expand(3, 9)), positions)


def test_indices_keep_their_bounds_their_marks_and_their_distinctness():
    labels = torch.randint(5, 20, (300,)).index_fill(0, torch.arange(0, 300, 7), -100)
    drawn = redrawn(labels)
    assert (drawn == -100).sum() == (labels == -100).sum()
    assert set(drawn.tolist()) <= {-100, *range(5, 20)}
    order = torch.randn(6, 50).argsort()
    assert torch.equal(redrawn(order).sort().values, torch.arange(50).expand(6, 50))
    assert len(redrawn(torch.randperm(10**4)[:99].view(9, 11).t()).unique()) == 99


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.bfloat16], ids=str)
def test_masks_keep_their_diagonal_or_their_count_and_leave_each_row_a_position(dtype):
    def as_mask(kept):
        return (
            kept
            if dtype == torch.bool
            else torch.zeros(kept.shape, dtype=dtype).masked_fill(~kept, torch.finfo(dtype).min)
        )

    causal = as_mask(torch.ones(5, 8, dtype=torch.bool).tril(3)).expand(2, 4, 5, 8)
    assert torch.equal(redrawn(causal), causal)
    padded = as_mask(torch.arange(7) < torch.tensor([[1], [2], [1], [3], [1]]))
    drawn = redrawn(padded)
    assert torch.equal(drawn.flatten().sort().values, padded.flatten().sort().values)
    assert torch.equal(drawn[:, 0], padded[:, 0])


def test_floats_keep_their_sign_their_scale_and_their_zeros():
    assert redrawn(torch.rand(999) + 1e-3).min() > 0
    assert redrawn(torch.randn(999, 2)[:, 0].log_softmax(0)).max() < 0
    assert float(redrawn(torch.randn(9999) * 1e-6).std()) == pytest.approx(1e-6, rel=0.1)
    assert float((redrawn(torch.randn(9999).relu()) == 0).float().mean()) == pytest.approx(0.5, abs=0.03)
    assert redrawn(torch.tensor([math.nan, 1, math.inf])).isfinite().all()
    assert redrawn(torch.empty(0, 3)).numel() == 0


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{size: [4], distribution: ascending}", "integer dtype"),
        ("{size: [4], masked: {value: 0}}", "either `share` or `above`"),
        ("{size: [4], masked: {value: 0, above: 0}}", "two dimensions"),
        ("{size: [4], device: cuda}", "only be cpu"),
        ("{argument: x, keyword: true}, {size: [4]}", "must come last"),
        ("{argument: y}", "lacks the field 'y'"),
        ("{argument: x}", "unknown key 'sise'"),
    ],
)
def test_a_mistake_in_an_input_is_named(tmp_path, entry, message):
    files = {
        "op/it.yaml": f"inputs: [{entry}]\nimpls: {{a: torch.neg}}",
        "shape/it/default.yaml": "x: {sise: [3]}",
    }
    quickly(tmp_path, "op=it", config=write(tmp_path / "mine", files)).assert_refused(message)


def test_work_is_counted_for_groups_attention_and_gathers():
    x, weight = torch.randn(2, 8, 10, 10, requires_grad=True), torch.randn(8, 1, 3, 3, requires_grad=True)
    forward = 2 * 2 * 8 * 8 * 8 * 9
    assert operators.cost_of(lambda: functional.conv2d(x, weight, groups=8)).flops == forward
    assert (
        operators.cost_of(lambda: functional.conv2d(x, weight, groups=8).sum().backward()).flops
        == 3 * forward
    )
    attention = operators.cost_of(lambda: functional.scaled_dot_product_attention(x, x, x, is_causal=True))
    assert attention.flops == 2 * 2 * 8 * 10 * 10 * 10
    table, indices = torch.randn(1000, 16), torch.arange(5)
    assert operators.cost_of(lambda: functional.embedding(indices, table)).bytes == 5 * (2 * 64 + 8)
    assert operators.cost_of(lambda: table.t()[:3].view(3, 1000)) == (0, 0)


def event(name, start, end, kind="CPU", own=0, linked=0, thread=1):
    values = {
        "name": name,
        "start_ns": start * 1000,
        "end_ns": end * 1000,
        "duration_ns": (end - start) * 1000,
    }
    values |= {
        "device_type": SimpleNamespace(name=kind),
        "correlation_id": own,
        "linked_correlation_id": linked,
    }
    values |= {"start_thread_id": thread, "is_user_annotation": name.startswith("opsweep")}
    return SimpleNamespace(**{key: (lambda value=value: value) for key, value in values.items()})


def test_a_gpus_kernels_go_to_the_calls_that_launched_them():
    host = [
        event(f"{calls.CALL}0", 0, 10, own=1), event("aten::mm", 1, 9, own=2),
        event("aten::empty", 2, 3, own=3),
        event(calls.DESCRIBING, 11, 14, own=4), event("aten::aminmax", 12, 13, own=5),
        event(f"{calls.CALL}1", 15, 20, own=6, thread=2),
        event("aten::neg", 16, 19, own=7, thread=2),
    ]  # fmt: skip
    kernels = [
        event("gemm", 50, 150, "CUDA", linked=2), event("memset", 40, 42, "CUDA", linked=3),
        event("ours", 150, 170, "CUDA", linked=5), event("neg", 170, 175, "CUDA", linked=7),
        event("triton", 180, 210, "CUDA"), event(f"{calls.CALL}0", 40, 150, "CUDA", linked=1),
    ]  # fmt: skip
    assert recording.attributed(host, 2) == ([8, 3], {})
    assert recording.attributed(host + kernels, 2) == ([102, 5], {"triton": [30]})


@pytest.mark.parametrize(
    ("device", "count", "us", "is_bound"),
    [
        ("cpu", 4, 800, False),
        ("cpu", 400, 1200, True),
        ("cpu", 4, 300, True),
        ("cuda", 400, 900, False),
        ("cuda", 4, 600, True),
    ],
)
def test_a_step_is_called_host_bound_where_kernels_do_little_of_it(device, count, us, is_bound):
    operator = StepOperator(Callee("aten::neg"), [StepCase({}, count, us, bytes=1e6)], op="neg")
    step = Step([operator], 1000, 0, 9, device, 1, {}, [], False, "It", {"copy_gb_per_s": 10, "floor_us": 1})
    assert any("bound by the host" in line for line in view.remarks(step)) == is_bound
    if (count, us) == (4, 800):
        assert [cell.text for cell in view.ranking(step).lines[0]] == [
            "neg",
            "80.0%",
            "800 µs",
            "4",
            "1",
            "50%",
            "40.0%",
        ]


def of_step(times, size, count, profiled_us, device="cpu", bound="kernels", **columns):
    step = {"time_us": 1000, "bound": bound, "hardware": HARDWARE[device], "threads": 2, "dtype": "half"}
    step |= {"count": count, "profiled_us": profiled_us, "baseline": "torch"}
    return case(times, {"n": size}, device, step=json.dumps(step), **columns)


def printed(report, tmp_path, *cases):
    return report(stored(tmp_path / "run", *cases), "--format", "markdown").out


def test_totals_choices_and_the_step_follow_from_the_counts(report, tmp_path):
    text = printed(
        report, tmp_path,
        of_step({"torch": 100, "a": 50, "b": 80}, 1, 4, 410),
        of_step({"torch": 10, "a": 20, "b": 5}, 2, 20, 200),
        of_step({"torch": 30, "a": ("wrong", "it differs"), "b": 60}, 3, 1, 30),
    )  # fmt: skip
    assert "| scale n=1 | a | 4 | 400 µs | 200 µs 2.00x |" in text
    assert "| scale n=2 | b | 20 | 200 µs | 100 µs 2.00x |" in text
    assert "| scale n=3 | torch | 1 | 30.0 µs | 30.0 µs 1.00x |" in text
    assert "| scale | 25 | 640 µs | 630 µs | 630 µs 1.00x | 480 µs 1.31x | 330 µs 1.91x |" in text
    assert "| the predicted step |  |  | 1.00 ms | 1.00 ms 1.00x | 850 µs 1.18x | 700 µs 1.43x |" in text


@pytest.mark.parametrize(
    ("rows", "sentence"),
    [
        (of_step({"torch": 100, "a": 50}, 1, 4, 200), "a step of 900 µs"),  # no more than it took in the step
        (of_step({"torch": 100, "a": 99}, 1, 4, 400, verdict="tie"), "a step of 1.00 ms"),
        (of_step({"torch": 10, "a": 5}, 1, 4, 400), "a prediction is rough"),
        (of_step({"a": 50}, 1, 4, 400), "time stands in for torch at 1 shape"),
        (of_step({"torch": 100, "a": 50}, 1, 4, 400, dtype="float"), "the step was captured in half"),
        (of_step({"torch": 100, "a": 50}, 1, 4, 400, hardware="Other"), "captured on Some CPU"),
        (of_step({"torch": 3, "a": 1}, 1, 10, 30, "cuda", "host", call_us=12), "a step of 1.00 ms"),
    ],
    ids=["capped", "tie", "disturbed", "no baseline", "dtype", "hardware", "host"],
)
def test_a_prediction_claims_no_more_than_the_rows_show(report, tmp_path, rows, sentence):
    assert sentence in printed(report, tmp_path, rows)


def test_every_section_of_a_large_run_has_its_charts(report, tmp_path):
    run = stored(tmp_path / "run", *(case({"a": 2, "b": 1}, {"n": 8}, op=f"op{n}") for n in range(26)))
    assert report(run).code == 0
    assert (run / "report.html").read_text().count('data-chart="speedup"') == 26
