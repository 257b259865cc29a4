"""`gate` on real repositories. A slow kernel sleeps, so no test depends on how fast the machine is."""

import json
import subprocess

import pytest

import runner
from runner.execution.revision import Revision
from runner.results import compare
from runner.results.change import Estimate
from tests.support.command import opsweep, spawned, write

KERNEL = "import time\ndef negate(x):\n    time.sleep({})\n    return -x\n"
OP = "inputs: [{size: [n]}]\nreference: torch.neg\nimpls: {mine: mylib.kernels.negate}"
WORDS = "-cd", "bench", "op=negate", "shape.n=8", "device=cpu", "timing=quick", "timing.rounds=8"
# What setuptools leaves in site-packages for an editable install of a package that is not at the top.
FINDER = """
import importlib.util, sys
class Editable:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name == "mylib":
            return importlib.util.spec_from_file_location(name, {!r})
sys.meta_path.append(Editable)
"""


def git(folder, *words):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    return subprocess.run(
        ["git", *who, *words], cwd=folder, capture_output=True, text=True, check=True
    ).stdout


def repository(folder, files):
    git(write(folder, files), "init")
    git(folder, "add", ".")
    git(folder, "commit", "--no-verify", "-m", "First")
    return folder


def state(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("install", ["path", "finder"])
def test_each_side_imports_its_own_code_under_an_editable_install(tmp_path, install):
    package = {"python/mylib/__init__.py": "", "python/mylib/kernels.py": KERNEL.format(0.002)}
    checkout = repository(tmp_path / "repository", package | {"bench/op/negate.yaml": OP})
    write(checkout, {"python/mylib/kernels.py": KERNEL.format(0.02)})
    write(tmp_path, {"site/sitecustomize.py": FINDER.format(str(checkout / "python/mylib/__init__.py"))})
    path = f"{checkout / 'python' if install == 'path' else tmp_path / 'site'}:{runner.__path__[0]}/.."
    before = state(checkout)

    outcome = spawned(
        checkout, "gate", "HEAD", *WORDS, f"out={tmp_path}/run", "--format=markdown", env={"PYTHONPATH": path}
    )

    assert (outcome.code, state(checkout) == before) == (1, True), outcome.out + outcome.err
    new, old = (runner.load(tmp_path / name).iloc[0] for name in ("run", "run/revision"))
    assert (new["repeats"], old["repeats"], new["code"] != old["code"]) == (3, 3, True)
    assert new["time_us"] > 20_000
    commit = git(checkout, "rev-parse", "HEAD")[:10]
    assert outcome.out.startswith("**FAILED")
    assert f"working tree at {commit} with changes, and old is HEAD at {commit}." in outcome.out
    assert new["hardware"].partition(" (")[0] in outcome.out.replace("\\", "")


@pytest.fixture
def checkout(tmp_path):
    files = {"mylib/__init__.py": "", "mylib/kernels.py": KERNEL.format(0.02), "bench/op/negate.yaml": OP}
    return repository(tmp_path, files)


def test_only_undecided_rows_get_more_repeats_and_faster_code_passes(checkout, monkeypatch):
    write(checkout, {"mylib/kernels.py": KERNEL.format(0.002)})
    weigh = compare._weigh

    def unsure_of_one_shape_at_first(found, before, after, *rest):
        change = weigh(found, before, after, *rest)
        is_open = found.new["shape"] == {"n": 9} and len(after) < 4
        return compare.replace(change, verdict="suspect") if is_open else change

    monkeypatch.setattr(compare, "_weigh", unsure_of_one_shape_at_first)
    outcome = opsweep(checkout, "gate", "HEAD", *WORDS, "shape.n=8,9", "--format=json", isolate=True)
    assert (outcome.code, json.loads(outcome.out)["outcome"]) == (0, "passed"), outcome.out
    assert list(outcome.rows["repeats"]) == list(runner.load(outcome.run / "revision")["repeats"]) == [3, 4]


def test_a_row_that_is_still_unsure_when_the_budget_ends_does_not_pass(checkout, monkeypatch):
    monkeypatch.setattr("runner.results.change.estimate", lambda *_: Estimate(0.0, -0.1, 0.1))
    outcome = opsweep(checkout, "gate", "HEAD", *WORDS, "--budget=0", isolate=True)
    assert (outcome.code, "raise --budget" in outcome.out, list(outcome.rows["repeats"])) == (3, True, [3])


def test_a_stored_baseline_gets_more_repeats_until_they_gain_little_or_the_budget_ends(checkout):
    def gate(*flags):
        return opsweep(checkout, "gate", "--baseline=old.json", *WORDS, "-cd", ".", "repeats=2", *flags)

    assert opsweep(checkout, *WORDS, "-cd", ".", "out=old").code == 0
    summary = json.loads((checkout / "old" / "summary.json").read_text())
    summary["rows"][0] |= {"repeats": 2, "each_repeat": json.dumps({"time_us": [15_000, 90_000]})}
    (checkout / "old.json").write_text(json.dumps(summary))
    outcome = gate("--budget=0s")
    assert (outcome.code, list(outcome.rows["repeats"]), "suspect" in outcome.out) == (3, [2], True)
    outcome = gate()
    assert (outcome.code, list(outcome.rows["repeats"])) == (3, [8])


def test_a_revision_that_cannot_run_lets_nothing_pass(tmp_path):
    files = {
        "mylib/kernels.py": "from mylib.built import negate",
        "bench/op/negate.yaml": OP,
        ".gitignore": "built.py",
    }
    checkout = repository(tmp_path, files | {"mylib/__init__.py": "", "mylib/built.py": KERNEL.format(0)})
    outcome = opsweep(checkout, "gate", "HEAD", *WORDS, isolate=True)
    assert (outcome.code, "Passed" in outcome.out) == (3, False)
    assert "at the revision: ModuleNotFoundError" in outcome.out


def test_code_that_only_the_working_tree_has_is_not_compared_with_itself(checkout):
    write(
        checkout,
        {"moved/op/negate.yaml": OP.replace("mylib.kernels", "own"), "moved/own.py": KERNEL.format(0)},
    )
    outcome = opsweep(checkout, "gate", "HEAD", "-cd", "moved", *WORDS[2:], "--budget=0", isolate=True)
    assert (outcome.code, "both sides ran the same code" in outcome.err) == (2, True)


def test_a_new_op_or_impl_appears_beside_those_that_are_gated(checkout):
    write(
        checkout,
        {"bench/op/fresh.yaml": OP, "bench/op/negate.yaml": OP.replace("{mine", "{extra: torch.neg, mine")},
    )
    more = "op=negate,fresh", "impl=mine,extra", "--format=json", "--threshold=9900%"
    outcome = opsweep(checkout, "gate", "HEAD", *WORDS, *more, isolate=True)
    verdicts = sorted(row["verdict"] for row in json.loads(outcome.out)["rows"])
    assert (outcome.code, verdicts) == (0, ["appeared", "appeared", "same"])


def test_a_mistake_is_one_line_and_leaves_no_run(checkout, tmp_path_factory):
    opsweep(checkout, "gate", "nowhere", *WORDS).assert_refused("no revision 'nowhere'")
    opsweep(checkout, "gate", *WORDS).assert_refused("needs a revision")
    opsweep(checkout, "gate", "HEAD", "--budget=soon").assert_refused("90s")
    opsweep(tmp_path_factory.mktemp("bare"), "gate", "HEAD", "op=hbc").assert_refused("not a git repository")
    opsweep(checkout, "gate", "HEAD", *WORDS, "--impl=mien", isolate=True).assert_refused("'mine'")
    write(checkout, {"bench/op/fresh.yaml": OP})
    opsweep(checkout, "gate", "HEAD", *WORDS, "op=fresh", isolate=True).assert_refused(
        "at ", "unknown op 'fresh'"
    )
    assert list((checkout / "outputs").iterdir()) == []


def test_a_copy_has_submodules_files_that_an_archive_omits_and_untracked_inputs(tmp_path, monkeypatch):
    inner = repository(tmp_path / "inner", {"k.py": "old"})
    outer = repository(tmp_path / "outer", {".gitattributes": "hidden export-ignore", "hidden": "1"})
    git(outer, "-c", "protocol.file.allow=always", "submodule", "add", inner, "lib")
    git(outer, "commit", "--no-verify", "-m", "Second")
    monkeypatch.chdir(write(outer, {"lib/k.py": "new", "data/x.npy": "x", "draft.py": ""}))
    tree = Revision.copied("HEAD", tmp_path / "copy").tree
    assert [(tree / name).read_text() for name in ("lib/k.py", "hidden", "data/x.npy")] == ["old", "1", "x"]
    assert not (tree / "draft.py").exists()
