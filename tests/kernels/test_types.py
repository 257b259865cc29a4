"""What a type checker sees of the library, from a user's script."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

from ops import calibration, depthwise, embeddings, sparsity

ROOT = Path(__file__).parents[2]
FAMILIES = calibration, depthwise, embeddings, sparsity

# In strict mode, an `ignore` on a line that has no such error is an error itself.
SCRIPT = """
# mypy: disallow-untyped-calls, disallow-untyped-decorators
from typing import assert_type

import torch
from torch import Tensor, nn

from ops import calibration, depthwise, embeddings, sparsity

x = torch.ones(8, 8)
assert_type(calibration.histogram_binning_calibration(x, x, x, 0.4), tuple[Tensor, Tensor])
assert_type(depthwise.depthwise_conv2d(x, x, stride=(2, 1), padding="VALID"), Tensor)
assert_type(embeddings.dequantize_tables(embeddings.quantize_tables(x, [4, 4]), [4, 4]), Tensor)
assert_type(embeddings.all_to_one_device([x], "cpu"), list[Tensor])
bags = embeddings.TableBatchedEmbeddingBag.from_float([x], "int4")
assert_type(bags(x, x, per_sample_weights=x), Tensor)
assert_type(sparsity.sparsify24(x, gelu=True), sparsity.Sparse24Tensor)
assert_type(sparsity.sparsify24_ste(x).to_dense(), Tensor)
assert_type(sparsity.sparsify_(nn.Linear(8, 8), sparsity.block_sparse_weight(16)), nn.Module)

bags(x, [0, 1])  # type: ignore[arg-type]
depthwise.depthwise_conv2d(x, x, stride=1.5)  # type: ignore[arg-type]
embeddings.quantize_rowwise(x, bits="8")  # type: ignore[arg-type]
sparsity.sparsify24(x, algorithm="")  # type: ignore[call-arg]
sparsity.Int4SemiSparseConfig(group_size=None)  # type: ignore[arg-type]
"""


def test_a_script_is_checked_against_the_real_signatures(tmp_path):
    exported = {
        f"{family.__name__[4:]}.{name}": getattr(family, name)
        for family in FAMILIES
        for name in family.__all__
    }
    functions = [name for name, value in exported.items() if inspect.isfunction(value)]
    (tmp_path / "script.py").write_text(SCRIPT + "".join(f"reveal_type({name})\n" for name in functions))
    # On the import path, as when it is installed, a package's types count only if it has py.typed.
    # With the project's settings, mypy reuses what `make lint` found out about torch.
    options = "--config-file", ROOT / "pyproject.toml", "--cache-dir", ROOT / ".mypy_cache"
    command = [sys.executable, "-m", "mypy", *options, "script.py"]
    ended = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    revealed = [
        line.partition("Revealed type is")[2] for line in ended.stdout.splitlines() if "Revealed" in line
    ]
    vague = [name for name, kind in zip(functions, revealed, strict=True) if "Any" in kind]
    assert vague == ["sparsity.register_sparsify_handler"]  # a handler's own types are kept
