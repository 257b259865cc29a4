"""Does sparsity pay for a model's linear layers? Times each distinct size, and totals them for each config.

    python examples/does_it_pay.py ROWS [OVERRIDE ...]

For your own model, call `write_shapes(model, rows, folder)` and then `totals(folder)`.
"""

import collections
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import yaml
from torch import nn

import runner
from ops.sparsity.linear.walk import matches


def write_shapes(model: nn.Module, rows: int, folder: Path) -> None:
    """Writes `shape=my_model`, with the layers that `sparsify_` would convert."""
    sizes = collections.Counter(
        (match.module.in_features, match.module.out_features) for match in matches(model, None)
    )
    if not sizes:
        raise ValueError("the model has no dense nn.Linear layer")
    cases = [
        {"in_features": inner, "out_features": outer, "layers": count}
        for (inner, outer), count in sizes.items()
    ]
    file = folder / "shape" / "sparse_linear" / "my_model.yaml"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(yaml.safe_dump({"rows": rows, "cases": cases}))


def totals(folder: Path, *overrides: str) -> pd.DataFrame:
    """The microseconds that a pass spends in the linear layers, as a caller sees them."""
    out = tempfile.mkdtemp(prefix="run_", dir=folder)
    command = [
        "--config-dir",
        str(folder),
        "op=sparse_linear",
        "shape=my_model",
        "impl=dense,numba",
        f"out={out}",
    ]
    subprocess.run([sys.executable, "-m", "runner", *command, *overrides], check=True)
    rows = runner.load(out)
    rows["total_us"] = rows["call_us"] * [json.loads(shape)["layers"] for shape in rows["shape"]]
    sums = rows.groupby(["device", "dtype", "variant", "impl"])["total_us"].sum(min_count=1).unstack()
    return pd.DataFrame(
        {"dense_us": sums["dense"], "sparse_us": sums["numba"], "speedup": sums["dense"] / sums["numba"]}
    )


if __name__ == "__main__":
    if len(sys.argv) < 2 or not sys.argv[1].isdigit():
        sys.exit(__doc__)
    encoder = nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024, device="meta") for _ in range(6)))
    write_shapes(encoder, int(sys.argv[1]), Path("outputs/my_model"))
    print(totals(Path("outputs/my_model"), *sys.argv[2:]).round(2).to_string())
