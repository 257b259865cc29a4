import ast
import graphlib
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


def imports(package):
    """Each module of `package` with the modules that it imports, inside functions too."""
    found = {}
    for path, text in sources(package).items():
        names = set()
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                inner = {f"{node.module}.{alias.name}" for alias in node.names}
                names |= {name if is_module(name) else node.module for name in inner}
        found[".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")] = names
    return found


def is_module(name):
    path = ROOT / name.replace(".", "/")
    return path.is_dir() or path.with_suffix(".py").exists()


def test_each_part_of_the_runner_imports_only_those_beneath_it():
    beneath = {
        "core": set(),
        "system": {"core"},
        "config": {"core", "system"},
        "results": {"core", "system"},
        "worker": {"core", "system"},
        "report": {"core", "results"},
        "tuning": {"core"},
        "execution": {"core", "system", "config", "results", "tuning"},
        "cli": {"core", "system", "config", "results", "report", "execution"},
        "api": {"core", "system", "config", "results", "report", "execution", "worker", "tuning"},
    }
    for module, names in imports("runner").items():
        part = [*module.split("."), ""][1]
        if part in beneath:
            assert {name.split(".")[1] for name in names if name.startswith("runner.")} <= beneath[part] | {
                part
            }
            libraries = {name.partition(".")[0] for name in names}
            assert part in ("worker", "api") or "torch" not in libraries, module
            assert part in ("config", "execution", "cli") or "hydra" not in libraries, module


def test_the_runner_has_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter(imports("runner")).static_order())) > len(sources("runner"))


def test_nothing_beneath_the_command_line_prints_reads_its_arguments_or_changes_folder():
    pattern = r"(?<![\w.])print\(|print_exc|sys\.argv\[|sys\.std(out|err)|chdir\(|^\s+global "
    found = [path for path, text in sources("runner").items() if re.search(pattern, text, re.MULTILINE)]
    assert {path.parent.name for path in found} == {"cli"}


def test_the_runner_reaches_torchs_private_names_through_one_module():
    pattern = r"\btorch(\.\w+)*\._[A-Za-z]|from torch\S* import _"
    assert [path.name for path, text in sources("runner").items() if re.search(pattern, text)] == [
        "torch_private.py"
    ]
