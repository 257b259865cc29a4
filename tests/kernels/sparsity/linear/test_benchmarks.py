import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import runner
from ops.sparsity.linear import dense_peers, peers
from tests.support.command import ROOT, environment, quickly


def test_a_models_layers_are_totalled_by_their_counts(tmp_path):
    options = "device=cpu", "dtype=float", "variant=block,int4", "timing=quick"
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / "does_it_pay.py", "4", *options],
        cwd=tmp_path, env=environment(), capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    rows = runner.load(*tmp_path.glob("outputs/my_model/run_*")).query(
        "variant == 'int4' and impl == 'numba'"
    )
    assert [json.loads(shape)["layers"] for shape in rows["shape"]] == [6, 6]
    assert all(0.3 < json.loads(figures)["error"] < 0.45 for figures in rows["metrics"])
    assert not any("falls back" in str(notes) for notes in rows["notes"])
    variant, _, total, _ = done.stdout.splitlines()[-1].split()
    assert (variant, float(total)) == ("int4", pytest.approx(6 * rows["call_us"].sum(), abs=0.01))


@pytest.mark.gpu
@pytest.mark.parametrize("rival", ["torch", "torchao"])
def test_a_rival_gives_the_pruned_layers_result(rival, tmp_path):
    pytest.importorskip(rival)
    words = "op=sparse_linear", "variant=semi,block", "dtype=half,bfloat16", "shape.rows=1,16,256"
    outcome = quickly(tmp_path, *words, f"impl={rival}", device="cuda")
    outcome.assert_all_ok()
    assert len(outcome.rows.query("impl == @rival")) == 12


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variant", "rival", "package"), [("int8", "dense_fp8", "torch"), ("int4", "dense_int4", "humming")]
)
def test_a_dense_rival_gives_the_result_of_its_own_quantised_weight(variant, rival, package, tmp_path):
    pytest.importorskip(package)
    outcome = quickly(tmp_path, "op=sparse_linear", f"variant={variant}", f"impl={rival}", device="cuda")
    assert set(outcome.rows.query("impl == @rival")["status"]) == {"ok"}


def test_the_fp8_rival_is_near_the_dense_layer_and_nearer_its_reference():
    x, weight, bias = torch.randn(3, 32).half(), torch.randn(16, 32).half(), torch.randn(16).half()
    want = dense_peers.fp8_result(x, weight, bias).float()
    torch.testing.assert_close(dense_peers.fp8(None, x, weight, bias)().float(), want, rtol=2e-3, atol=1e-2)
    assert 0.01 < (want - (x @ weight.t() + bias)).norm() / want.norm() < 0.08


@pytest.mark.parametrize(
    ("variant", "taken", "refused"),
    [("semi", [1, 24, 1000], [0]), ("block", [0, 5, 16, 32, 192, 4096], [24, 48, 100, 129, 130, 1000])],
)
def test_torchao_is_skipped_at_row_counts_that_it_cannot_take(variant, taken, refused, monkeypatch):
    monkeypatch.setattr(peers, "why_not_loaded", lambda *needs: None)

    def reason(rows):
        shape = {"rows": rows, "in_features": 768, "out_features": 3072, "blocksize": 64}
        return peers.skip_torchao(SimpleNamespace(variant=variant, shape=shape, device=torch.device("cuda")))

    assert [rows for rows in taken + refused if reason(rows)] == refused


def test_a_whole_model_is_timed_beside_its_dense_form(tmp_path, device):
    outcome = quickly(
        tmp_path, "op=whole_model", "shape.width=64", config=ROOT / "examples", device=device.type
    )
    outcome.assert_all_ok()
    assert len(outcome.rows) == 8
