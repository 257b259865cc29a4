import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def sources(package):
    return {path: path.read_text() for path in (ROOT / package).rglob("*.py")}


def test_ops_never_imports_the_runner():
    assert [path for path, text in sources("ops").items() if re.search(r"(from|import) runner\b", text)] == []


def test_the_runner_names_no_operator():
    names = [path.stem for path in (ROOT / "conf" / "op").iterdir()]
    names += [path.name for path in (ROOT / "ops").iterdir() if any(path.rglob("api.py"))]
    pattern = rf"(?m)^\s*(from|import) ops\b|\b({'|'.join(names)})\b(?!\", \"null)"  # YAML has a merge too
    assert [path for path, text in sources("runner").items() if re.search(pattern, text)] == []


def test_the_public_functions_load_no_peer_and_no_benchmark_code():
    script = "import sys, ops.calibration, ops.depthwise, ops.embeddings, ops.sparsity; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True
    ).stdout.split()
    assert {"ops.calibration.api", "ops.embeddings.bags.api"} <= set(loaded)
    assert [
        name for name in loaded if re.search(r"^(fbgemm|runner|numba)|^ops.*(bench|peers|reference)", name)
    ] == []
