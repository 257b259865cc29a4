"""What earlier releases stored still opens whole, and is still resumed."""

import json
import re
import shutil

import pandas as pd
import pytest

import runner
from runner.config.catalog import Catalog
from runner.execution import sweep
from runner.results.store import Run
from runner.system import cpu
from tests.support import ROOT
from tests.support.command import opsweep

RUNS = sorted((ROOT / "tests" / "support" / "released").glob("*/runs/*"))


@pytest.fixture(params=RUNS, ids=lambda path: f"{path.parents[1].name}-{path.name}")
def run(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "run")


def contents(run):
    return {path.name: path.read_bytes() for path in run.iterdir()}


def test_there_are_runs_to_open():
    assert len(RUNS) >= 2


@pytest.mark.parametrize("name", ["", "summary.json", "results.csv"])
def test_every_stored_value_is_read(run, name):
    before = contents(run)
    rows = runner.load(run / name).drop(columns="run")
    stored = pd.read_csv(
        run / "results.csv", keep_default_na=False, na_values=dict.fromkeys(rows.select_dtypes("number"), "")
    )
    pd.testing.assert_frame_equal(rows[stored.columns], stored.astype(rows.dtypes[stored.columns]), rtol=1e-5)
    clocks = rows.query("status == 'ok'").groupby("device")["clock"].agg(set).to_dict()
    assert clocks.items() <= {"cpu": {"wall"}, "cuda": {"events"}}.items()
    assert contents(run) == before


def test_each_repeat_keeps_its_samples(run):
    lines = list(map(json.loads, (run / "rows.jsonl").read_text().splitlines()))
    rows = runner.load(run, repeats=True).query("status == 'ok'")
    assert rows[["repeat", "raw_us"]].values.tolist() == [
        [line["repeat"], line["raw_us"]] for line in lines if line["status"] == "ok"
    ]


def test_it_is_reported_and_compared(run):
    shown = opsweep(run, "report", ".")
    assert (shown.code, "warning" in shown.err) == (0, False), shown.err
    assert "<svg" in (run / "report.html").read_text()
    opsweep(run, "compare", "summary.json", "results.csv").assert_refused("the same run")
    again = runner.load(run).assign(time_us=lambda rows: rows["time_us"] * 1.001)
    again.to_csv(run.with_name("again.csv"))
    for name in (".", "summary.json", "results.csv"):
        assert opsweep(run, "compare", name, "../again.csv", "--threshold=99999%").code == 0


def test_it_is_resumed(run, monkeypatch):
    record = json.loads((run / "run.json").read_text())
    record["config_dirs"] = [str(ROOT / "examples")] * len(record["config_dirs"])
    record["machine"]["devices"] = {"cpu": re.sub(r" \(\w+ \d[^)]*\),", ",", cpu.name())}
    (run / "run.json").write_text(json.dumps(record))
    monkeypatch.setattr(sweep, "_versions", lambda cases: record["versions"])
    lines = (run / "rows.jsonl").read_text().splitlines(keepends=True)
    (run / "rows.jsonl").write_text("".join(lines[1:]))

    outcome = opsweep(run, "resume", ".")

    assert outcome.code == 0, outcome.out + outcome.err
    *kept, added = (run / "rows.jsonl").read_text().splitlines(keepends=True)
    assert kept == lines[1:]
    assert json.loads(added).keys() >= json.loads(lines[0]).keys()
    assert json.loads(added)["status"] == "ok"
    assert Run(run).record()["command"] == record["command"]


def test_the_gpu_devices_of_format_1_become_todays(tmp_path):
    clocks = {
        "cuda": "cuda_clock.CudaClock",
        "rocm": "rocm_clock.RocmClock",
        "opencl": "opencl_clock.OpenClClock",
    }
    jobs = [
        {"op": {}, "device": {"name": name, "clock": f"runner.worker.{clock}"}}
        for name, clock in clocks.items()
    ]
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 1, "jobs": jobs}))
    for job in Run(tmp_path).record()["jobs"]:
        assert job["device"].items() <= Catalog().read("device", job["device"]["name"]).items()
        assert job["timing"]["clock"] == "events"
