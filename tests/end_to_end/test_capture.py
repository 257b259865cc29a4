"""`capture` on small steps. `share=1` keeps every operator, so no test depends on how long one takes."""

import json
import struct

import pytest
import torch
import yaml
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import runner
from runner.worker import switches
from tests.end_to_end.test_gate import repository
from tests.support import ROOT
from tests.support.command import opsweep, spawned, write
from tests.support.projects.capture import captured_models as models

PROJECT = ROOT / "tests" / "support" / "projects" / "capture"
BRIEFLY = "timing=quick", "timing.rounds=6"


def captured(step, folder, **keys):
    return runner.capture(step, folder / "captured", **{"share": 1, "quiet": True} | keys)


def cases(result, op):
    shapes = yaml.safe_load((result.folder / "shape" / op / "default.yaml").read_text())
    return [shapes | case for case in shapes.pop("cases")]


def op_file(result, op):
    return yaml.safe_load((result.folder / "op" / f"{op}.yaml").read_text())


def swept(result, *words, **options):
    return opsweep(result.folder.parent, "--config-dir", result.folder, *words, *BRIEFLY, **options)


def add_impl(result, op, line, code):
    with (result.folder / "op" / f"{op}.yaml").open("a") as file:
        file.write(f"  {line}\n")
    write(result.folder, {"my_kernels.py": code})


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, device):
    """A training step, with its modules, and the result of capturing it."""
    step = models.training(device)
    return step, captured(step, tmp_path_factory.mktemp("training"), modules=["RMSNorm", models.Gate])


def test_a_training_step_replays_with_no_edit_and_no_failed_row(sweep, device):
    _, result = sweep
    outcome = swept(result, "sweep=captured", isolate=True)
    outcome.assert_all_ok()
    written = result.operators.query("operator != 'aten::scalar_tensor' or op != ''")  # that one makes -inf
    assert set(outcome.rows.op) == set(written.op)
    assert {"embedding_dense_backward", "nll_loss_backward"} <= set(outcome.rows.op)
    # On a GPU, the optimizer's is `_foreach_addcdiv_`.
    assert outcome.rows.op.str.match("addcdiv_$" if device == "cpu" else ".*addcdiv_").any()
    assert sum(json.loads(step)["count"] for step in outcome.rows.step) == written.calls.sum()
    assert "Totals over the step" in outcome.out


def test_capturing_does_not_change_the_steps_results(sweep, device):
    step, result = sweep
    twin = models.training(device)
    for _ in range(result.step.calls):
        twin()
    assert step.losses == pytest.approx(twin.losses, rel=0 if device == "cpu" else 1e-3, abs=0)
    assert len(step.losses) == result.step.calls


def test_layouts_arguments_indices_and_masks_are_kept(sweep, device):
    step, result = sweep
    (looked_up,), (loss,) = cases(result, "embedding"), cases(result, "nll_loss_forward")
    bounds = [int(step.tokens.min()), int(step.tokens.max()) + 1]
    assert {"size": [4, 6], "dtype": "int64", "range": bounds}.items() <= looked_up["indices"].items()
    assert (loss["ignore_index"], loss["target"]["masked"]["value"]) == (-100, -100)
    assert {"size": [16, 50], "strides": [1, 16]}.items() <= next(
        one["mat2"] for one in cases(result, "mm") if one["mat2"]["size"] == [16, 50]
    ).items()
    if device == "cpu":
        (attention,) = cases(result, "scaled_dot_product_flash_attention_for_cpu")
        assert attention["attn_mask"]["masked"] == {"value": -torch.inf, "above": 0}
        assert attention["query"]["strides"] == [96, 8, 16, 1]


def test_a_module_is_one_op_with_its_parameters_shapes_and_its_backward_pass(sweep):
    _, result = sweep
    first, second = cases(result, "TinyRMSNorm_fwbw")[0], cases(result, "Gate_fwbw")[0]
    assert (first["count"], first["weight"]["size"], first["x"]["requires_grad"]) == (2, [16], True)
    assert (second["up_weight"]["size"], second["factor"]) == ([16, 16], 0.5)
    assert op_file(result, "Gate_fwbw")["backward"]
    assert not {"rsqrt", "native_batch_norm", "native_batch_norm_backward"} & set(result.operators.op)


def test_no_weight_and_no_input_is_written_unless_asked_for(sweep, tmp_path):
    step, result = sweep
    files = [file for file in result.folder.rglob("*") if file.is_file()]
    stored = b"".join(file.read_bytes() for file in files)
    assert {file.suffix for file in files} <= {".yaml", ".md", ".py", ".pyc", ".pkl"}
    for tensor in (step.tokens, *step.model.parameters()):
        assert tensor.detach().cpu().numpy().tobytes()[:16] not in stored
    assert struct.pack("f", models.SECRET) not in stored

    x, seen = torch.randn(6, 5).t()[1:4], []
    result = captured(lambda: x.cumsum(1), tmp_path, data=True)
    add_impl(result, "cumsum", "mine: my_kernels.keep", "import torch\nkeep = torch.cumsum")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "cumsum", lambda x, dim: seen.append((x.clone(), x.stride())) or x.cumsum(dim))
        swept(result, "sweep=captured").assert_all_ok()
    assert torch.equal(seen[0][0], x)
    assert seen[0][1] == x.stride()


def test_a_rival_is_one_line_and_is_probed_tuned_and_counted(tmp_path, device):
    result = captured(models.training(device), tmp_path, modules="TinyRMSNorm", share=None, top=1)
    code = """
        def rms_norm(x, weight, eps=1e-5, unused=0):
            return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
        def clamped(x, weight):
            return rms_norm(x.clamp(-20, 20), weight)
    """
    add_impl(result, "TinyRMSNorm_fwbw", "mine: {call: my_kernels.rms_norm, params: {unused: [1, 2]}}", code)
    add_impl(result, "TinyRMSNorm_fwbw", "clamped: {call: my_kernels.clamped, default: false}", code)
    assert (result.operators.op != "").sum() <= 2
    assert (
        "probe"
        in swept(result, "op=TinyRMSNorm_fwbw", "impl=clamped", f"device={device}").row("clamped").reason
    )

    tuned = swept(result, "tune", "sweep=captured", "op=TinyRMSNorm_fwbw")
    tuned.assert_all_ok()
    assert json.loads((tuned.run / "tuned.json").read_text())["entries"][0]["params"]["unused"] in (1, 2)
    assert "The best choices predict a step of" in tuned.out
    page = (tuned.run / "report.html").read_text()
    assert "<b>mine</b> is <code>my_kernels.rms_norm</code>" in page
    assert page.index("The best choice for each shape") < page.index("Totals over the step")


def test_the_command_offers_the_librarys_kernels_and_captures_a_custom_operator(tmp_path):
    done = spawned(PROJECT, "capture", "captured_models.serve", "--out", tmp_path / "it", "--share", 1)
    assert (done.code, done.err) == (0, "")
    assert [word for word in ("share", "calls", "shapes", "roof", "could save") if word not in done.out] == []

    usual = opsweep(tmp_path, "--config-dir", "it", "sweep=captured", *BRIEFLY, isolate=True).rows
    ran = usual.query("status == 'ok' and impl != 'torch'")
    assert sorted(ran.op) == ["convolution", "embedding_bag"]
    assert list(usual.query("status != 'ok'").reason) == ["it is no depthwise convolution"]
    assert json.loads(usual.query("op == 'captured_models_halve'")["shape"].item())["times"] == 2
    lossy = "op=addmm,embedding_bag", "impl=opsweep_semi,opsweep_int8,opsweep_int4"
    outcome = opsweep(tmp_path, "--config-dir", "it", "sweep=captured", *lossy, *BRIEFLY)
    outcome.assert_all_ok()
    assert len(outcome.rows) == 5


def test_the_depthwise_backward_pass_is_offered_too(tmp_path, device):
    layer, x = nn.Conv2d(4, 8, 3, 2, (1, 0), groups=4).to(device), torch.randn(2, 4, 9, 9, device=device)
    result = captured(lambda: layer(x.requires_grad_()).sum().backward(), tmp_path)
    outcome = swept(result, "sweep=captured", "op=convolution,convolution_backward")
    outcome.assert_all_ok()
    assert list(outcome.rows.impl) == ["torch", "opsweep"] * 2


def test_a_scripts_own_classes_and_operators_replay_without_the_script(tmp_path):
    script = """
        import torch, runner
        @torch.library.custom_op("script::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor:
            return 2 * x
        class Scale(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x).tanh()
        layer, x = Scale(8, 8), torch.randn(3, 8)
        torch.set_float32_matmul_precision("high")
        def step():
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
                return twice(layer(x))
        runner.capture(step, out="it", modules="Scale", share=1)
    """
    write(tmp_path, {"script.py": script})
    done = spawned(tmp_path, command=["script.py"])
    assert "Captured: 2 ops" in done.out, done.err
    (tmp_path / "script.py").unlink()
    written = (tmp_path / "it" / "op" / "Scale.yaml").read_text()
    assert "matmul_precision: high" in written
    assert "autocast: bfloat16" in written
    opsweep(tmp_path, "--config-dir", "it", "sweep=captured", *BRIEFLY, isolate=True).assert_all_ok()


def test_what_cannot_be_replayed_is_listed_with_its_share_and_reason(tmp_path, capsys):
    sparse, x, gate = torch.eye(8).to_sparse(), torch.randn(6, 8), models.Gate(8)
    lengths = torch.tensor([50, 1, 1, 2, 1, 1])

    def step():
        torch.fft.fft(x).abs()
        gate(x[None], factor=2, state=object())
        return sparse @ x.t(), torch.repeat_interleave(lengths, output_size=56)

    result = captured(step, tmp_path, modules="Gate", quiet=False)
    reasons = dict(result.operators.query("reason != '' and share > 0")[["operator", "reason"]].values)
    assert reasons["aten::mm"] == "it takes a torch.sparse_coo tensor"
    assert reasons["aten::abs"] == "it takes a tensor of torch.complex64"
    assert reasons["aten::repeat_interleave.Tensor"].startswith("it fails on drawn inputs")
    for text in (capsys.readouterr().out, (result.folder / "README.md").read_text()):
        assert "aten::abs" in text
        assert "Gate cannot be replayed, so its operators stand for it" in text
    assert "addmm" in set(result.operators.op)
    swept(result, "sweep=captured").assert_all_ok()


def test_operators_with_state_scratch_or_lists_replay(tmp_path, device):
    model = nn.Sequential(nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten(2)).to(device)
    recurrent = nn.LSTM(4, 4, device=device)
    x, optimizer = (
        torch.randn(3, 4, 4, 4, device=device),
        torch.optim.SGD(model.parameters(), 0.1, foreach=True),
    )

    def step():
        recurrent(y := model(x))  # which returns a workspace
        best = y.topk(2).indices
        (
            y.gather(-1, best).sum() + y[y > 0].sum() + functional.one_hot(best, 4).bfloat16().mul(2).sum()
        ).backward()
        optimizer.step()

    result = captured(step, tmp_path)
    assert set(result.operators.reason) == {""}
    swept(result, "sweep=captured").assert_all_ok()


def test_a_checkpoint_a_compiled_function_and_a_modules_own_data_are_accounted_for(tmp_path, capsys):
    block, gate, x = (
        nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)),
        models.Gate(8),
        torch.randn(1, 6, 8),
    )
    gate.logged, compiled = x.tolist(), torch.compile(lambda x: x.tanh())
    bags = nn.EmbeddingBag(9, 8)

    def step():
        y = checkpoint(block, gate(x, factor=1), use_reentrant=False)
        (compiled(y).sum() + bags(torch.arange(6).view(2, 3)).sum()).backward()

    result = captured(step, tmp_path, modules="Sequential,Gate", quiet=False)
    assert {"Sequential", "Sequential_fwbw"} <= set(result.operators.op)
    assert "gelu" not in set(result.operators.op)
    assert list(op_file(result, "embedding_bag")["impls"]) == ["torch"]
    printed = capsys.readouterr().out
    assert "ran uncompiled" in printed
    assert "a list that may be data" in printed


def test_gate_works_on_a_captured_folder(tmp_path):
    x = torch.randn(8, 8)
    result = captured(lambda: x.exp(), tmp_path)
    add_impl(result, "exp", "mine: my_kernels.exp", "def exp(x):\n    return x.exp()")
    repository(tmp_path, {})
    write(result.folder, {"my_kernels.py": "def exp(x):\n    return x.expm1()"})
    done = opsweep(
        tmp_path, "gate", "HEAD", "-cd", "captured", "sweep=captured", *BRIEFLY, "--budget", 0, isolate=True
    )
    assert done.code == 1, done.out + done.err
    assert done.row("mine").status == "wrong"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["captured_models.serve", "--out", PROJECT], "exists already"),
        (["serve"], "dotted path"),
        (["captured_model.serve"], "no module 'captured_model'"),
        (["captured_models.serv"], "did you mean 'serve'"),
        (["captured_models.Gate"], "takes no arguments"),
        (["captured_models.serve", "--modules", "Conv2"], "did you mean 'Conv2d'"),
        (["captured_models.serve", "--share", "95"], "at most 1"),
        (["captured_models.fails"], "return torch.ones(2) + torch.ones(3)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_names_its_cause_and_leaves_no_folder(tmp_path, words, message):
    done = opsweep(PROJECT, "capture", "--out", tmp_path / "it", *words)
    assert (done.code, message in done.err) == (2, True), done.err
    assert list(tmp_path.iterdir()) == []


def test_a_step_that_raises_leaves_the_process_and_the_folder_as_they_were(tmp_path):
    layer = nn.Linear(2, 2)

    def step():
        layer(torch.ones(2))
        if torch._C._len_torch_dispatch_stack():  # only while it is watched
            raise KeyError("the user's own")

    with pytest.raises(KeyError, match="the user's own"):
        captured(step, tmp_path, modules="Linear")
    assert (list(tmp_path.iterdir()), nn.modules.module._global_forward_hooks) == ([], {})
    with pytest.raises(runner.UsageError, match="ran no operator"):
        captured(lambda: None, tmp_path)


def test_capturing_a_module_leaves_no_trace_of_its_hooks(tmp_path):
    layer, x, before = torch.nn.Linear(4, 4), torch.randn(2, 4), switches.read(switches.HOOKS)
    runner.capture(lambda: layer(x), tmp_path / "captured", modules="Linear", quiet=True)
    assert switches.read(switches.HOOKS) == before
