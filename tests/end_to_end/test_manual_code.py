import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from runner import UsageError
from runner.config import command
from runner.config.catalog import Catalog
from runner.core.case import DeviceSpec
from runner.execution import kernel_code
from runner.results.store import Run
from tests.support.command import PROJECT, ROOT, opsweep, spawned, write

# The impl is its own reference, which would pass any edit if it ran the edited code too.
SCALE = """
    inputs: [{size: [8]}]
    reference: stand_in_gpu.scale
    variants:
      right: {kwargs: {factor: 3}}
      wrong: {kwargs: {factor: 5}}
      untouched: {kwargs: {factor: 7}}
    impls:
      numba: stand_in_gpu.scale
      torch: multiply.by
"""
FEW = ["timing.iters=2", "timing.warmup=1"]
HBC = ["op=hbc", "shape=tiny", "dtype=half", "device=cuda", "impl=numba,torch", *FEW]


def begin_with(instruction, path):
    path.write_text(path.read_text().replace("ld.param", f"{instruction};\n\tld.param", 1))


def said(outcome):
    log = outcome.run / "worker.log"
    return f"exit {outcome.code}\n{outcome.out}{outcome.err}{log.read_text() if log.exists() else ''}"


def marks(outcome, impl):
    assert outcome.run.exists(), said(outcome)
    rows = outcome.rows.query(f"impl == '{impl}'")
    return {row.variant: (row.status, row.manual_code) for row in rows.itertuples()}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """The real command and the real conf/device/cuda.yaml, on a stand-in for the GPU."""
    pytest.importorskip("numba_cuda")
    from ops.backend.kernel_code import Editor

    folder = tmp_path_factory.mktemp("manual")
    device = (ROOT / "conf/device/cuda.yaml").read_text().replace("cold", "hot")
    device = device.replace("runner.worker.devices.cuda.CudaDevice", "stand_in_gpu.Device")
    device = device.replace("cupti.CuptiTimer", "wall.WallTimer")
    multiply = "def by(x, factor):\n    return x * factor\n"
    write(folder, {"op/scale.yaml": SCALE, "device/cuda.yaml": device, "multiply.py": multiply})
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(PROJECT)
        import stand_in_gpu

        stand_in_gpu.install(monkeypatch)
        Editor(folder / "edits", [])
        for factor in (3, 5, 70):
            stand_in_gpu.kernel(factor).on(0, 1)
    begin_with("ret", folder / "edits/stand_in_gpu_scaling_5.ptx")
    options = ["op=scale", "device=cuda", "manual_code=edits", "dump_code=true", *FEW]
    return spawned(folder, "-cd", ".", "-cd", PROJECT, *options)


def test_only_the_rows_that_launched_edited_code_are_marked_and_wrong_code_is_wrong(sweep):
    assert marks(sweep, "numba") == {
        "right": ("ok", "stand_in_gpu_scaling_3.ptx"),
        "wrong": ("wrong", "stand_in_gpu_scaling_5.ptx"),
        "untouched": ("ok", ""),
    }, said(sweep)
    assert set(marks(sweep, "torch").values()) == {("ok", "")}
    assert sweep.code == 1
    assert [line.split()[0] for line in sweep.out.splitlines() if "!" in line] == ["right", "wrong", "!", "!"]
    assert "! manual code: numba (right): stand_in_gpu_scaling_3.ptx" in sweep.out


def test_a_file_that_nothing_launched_is_named_with_the_nearest_kernel(sweep):
    assert "matches stand_in_gpu_scaling_70.ptx; did you mean 'stand_in_gpu_scaling_7.ptx'?" in sweep.err


def test_the_run_keeps_the_code_that_ran_and_its_own_copy_of_the_edits(sweep):
    assert "Code of 3 kernels" in sweep.err
    assert [path.stem[-2:] for path in kernel_code.sources(str(sweep.run))] == ["_3", "_5", "_7"]
    kept = json.loads((sweep.run / "run.json").read_text())["manual_code"]
    assert len(kept) == 3
    for name in kept:
        assert (sweep.run / "manual_code" / name).read_text() == (sweep.folder / "edits" / name).read_text()


def test_compare_matches_the_rows_of_a_run_from_before_the_column_and_says_what_was_replaced(sweep, tmp_path):
    summary = json.loads((sweep.run / "summary.json").read_text())
    for row in summary["rows"]:
        del row["manual_code"], row["started"]
    (tmp_path / "old.json").write_text(json.dumps(summary | {"started": "earlier"}))
    outcome = opsweep(tmp_path, "compare", "old.json", sweep.run)
    assert "5 same" in outcome.out
    assert "! In NEW, manual code replaced stand_in_gpu_scaling_3.ptx, stand_in_gpu_scaling_5" in outcome.out
    assert "In OLD" not in outcome.out


@pytest.mark.parametrize(
    ("typed", "words"),
    [("absent", "no such folder"), ("empty", "holds no .ptx file"), ("full/a.ptx", "name the folder")],
)
def test_a_folder_without_code_is_refused(tmp_path, typed, words):
    write(tmp_path, {"empty/notes.txt": "", "full/a.ptx": ""})
    with pytest.raises(UsageError, match=words):
        kernel_code.sources(str(tmp_path / typed))


@pytest.mark.parametrize(
    ("typed", "words"),
    [("dump_code=true,false", "true or false"), ("manual_code=", "no folder"), ("sweep=mixed", "must agree")],
)
def test_the_options_hold_for_a_whole_run(tmp_path, typed, words):
    write(tmp_path, {"sweep/mixed.yaml": "parts: [{dump_code: true}, {dtype: half}]"})
    with pytest.raises(UsageError, match=words):
        command.parse(["op=hbc", typed], Catalog([tmp_path]))


@pytest.mark.parametrize("record", [{"dump_code": True}, {"manual_code": ["a.ptx"]}])
def test_the_options_are_refused_without_a_gpu(tmp_path, record):
    with pytest.raises(UsageError, match=r"^(dump|manual)_code: only CUDA .* on cpu only"):
        kernel_code.KernelCode(Run(tmp_path), record).require_an_editor(
            [SimpleNamespace(device=DeviceSpec("cpu"))]
        )


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A dump on the GPU, and a copy of it in which one kernel is fatal, one wrong and one as it was."""
    outcome = spawned(tmp_path_factory.mktemp("dump"), *HBC, "dump_code=true")
    assert outcome.code == 0, said(outcome)
    edits = Path(shutil.copytree(outcome.run / "code", outcome.folder / "edits"))
    outcome.files = {
        variant: next(edits.glob(f"*_direct_{variant}_*")) for variant in ("plain", "by_feature", "generic")
    }
    begin_with("trap", outcome.files["plain"])
    begin_with("ret", outcome.files["by_feature"])
    return outcome


@pytest.mark.gpu
def test_a_dump_on_the_gpu_has_each_kernel_and_marks_no_row(finished):
    assert set(marks(finished, "numba").values()) == {("ok", "")}, said(finished)
    texts = [path.read_text() for path in (finished.run / "code").iterdir()]
    assert len(texts) == 3, said(finished)
    assert [text[:400] for text in texts if "registers: 0" in text or "registers: " not in text] == []


@pytest.mark.gpu
def test_edits_on_the_gpu_are_checked_and_marked_and_outlive_their_worker(finished, tmp_path):
    outcome = spawned(tmp_path, *HBC, f"manual_code={finished.folder / 'edits'}")
    found = marks(outcome, "numba")
    assert {variant: file for variant, (_, file) in found.items()} == {
        variant: path.name for variant, path in finished.files.items()
    }, said(outcome)
    assert found["plain"][0] in ("error", "crash"), said(outcome)
    assert (found["by_feature"][0], found["generic"][0], outcome.code) == ("wrong", "ok", 1), said(outcome)
    assert set(marks(outcome, "torch").values()) == {("ok", "")}, said(outcome)


@pytest.mark.gpu
def test_a_graph_captures_the_edited_code(finished, tmp_path):
    chosen = ["variant=by_feature,generic", "impl=numba", "timing.cuda_graph=true"]
    outcome = spawned(tmp_path, *HBC, *chosen, f"manual_code={finished.folder / 'edits'}")
    assert marks(outcome, "numba") == {
        "by_feature": ("wrong", finished.files["by_feature"].name),
        "generic": ("ok", finished.files["generic"].name),
    }, said(outcome)
    assert f"matches {finished.files['plain'].name}" in outcome.err, said(outcome)
