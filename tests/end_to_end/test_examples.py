import importlib.util

import pytest

from tests.support.command import ROOT, opsweep, quickly, write

EXAMPLES = ROOT / "examples"
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

SOFTMAX = """
    inputs:                     # positional arguments: random normal, in the case's dtype and device
      - size: [rows, cols]      # names are fields of the shape
    kwargs: {dim: -1}
    impls:                      # the first is the baseline unless `baseline:` names another
      eager: torch.softmax
      compiled: {call: torch.softmax, compile: true}
      mine: my_kernels.softmax
"""
RMSNORM = """
    dtypes: [half, bfloat16]
    inputs:
      - {size: [tokens, hidden], requires_grad: true}
      - {size: [hidden], requires_grad: true}
    variants:
      fw: {}
      fwbw: {backward: true}
    impls:
      torch: my_kernels.rms_norm_reference
      triton:
        call: my_kernels.rms_norm
        kwargs: {eps: 1e-6, width: {field: hidden}}
        params: {block: [512, 1024]}
        needs: {devices: [cuda], packages: [triton]}
"""
KERNELS = """
    def softmax(x, dim):
        return x.log_softmax(dim).exp()

    def rms_norm_reference(x, weight):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight

    def rms_norm(x, weight, eps, width, block):
        assert (eps, width) == (1e-6, 512) and block in (512, 1024)
        return rms_norm_reference(x.float(), weight.float()).to(x.dtype)
"""


def test_a_users_own_folder_works_from_anywhere(tmp_path, device):
    files = {
        "op/softmax.yaml": SOFTMAX,
        "shape/softmax/default.yaml": "rows: 1024\ngrid:\n  cols: [1000, 4096]\n",
        "op/rmsnorm.yaml": RMSNORM,
        "shape/rmsnorm/default.yaml": "tokens: 256\nhidden: 512\n",
        "my_kernels.py": KERNELS,
    }
    write(tmp_path / "my kernels", files)
    (elsewhere := tmp_path / "elsewhere").mkdir()

    outcome = opsweep(
        elsewhere, "op=softmax,rmsnorm", "--config-dir", "../my kernels", "timing=quick", f"device={device}"
    )

    assert outcome.code == 0, outcome.out + outcome.err
    counts = outcome.rows.groupby(["impl", "status"]).size().to_dict()
    assert counts == {
        ("eager", "ok"): 2, ("compiled", "ok"): 2, ("mine", "ok"): 2, ("torch", "ok"): 4,
        ("triton", "ok" if device == "cuda" else "skipped"): 8,
    }  # fmt: skip


def test_the_yaml_and_numba_examples_run(tmp_path):
    outcome = quickly(tmp_path, "op=softmax,row_norm", config=EXAMPLES)
    outcome.assert_all_ok()
    assert set(outcome.rows["impl"]) == {"eager", "special", "torch", "mine"}


@needs_triton
def test_the_triton_example_runs(tmp_path, device):
    """Without a GPU, Triton's interpreter runs the same kernel."""
    small = ["shape.tokens=3", "shape.hidden=700", "dtype=half", "timing.iters=1", "timing.warmup=0"]
    interpreted = [*small, "op.impls.triton.needs.devices=[cpu]"] if device == "cpu" else []
    env = {"TRITON_INTERPRET": str(int(device == "cpu"))}
    outcome = quickly(tmp_path, "op=rmsnorm", *interpreted, config=EXAMPLES, device=device, env=env)
    outcome.assert_all_ok()
    assert set(outcome.rows["label"]) == {"torch", "triton block=512", "triton block=1024"}
