"""The tables of docs/performance.md, from made-up times for the cases that `sweep=bench` plans."""

import json
import re
from pathlib import Path

import pytest

from docs.figures import commands, models, tables
from docs.figures.__main__ import PAGE, main
from runner.core import rows
from runner.results import codec
from tests.support.planning import planned

# Than those of `sweep=bench`.
OTHERS = {"commands", "quality"} | {
    f"{name}_{device}" for name in ("decode", "vision", "capture") for device in ("cpu", "cuda")
}
TIMES_US = {"numba": 10.0, "compiled": 30.0, "fbgemm": 25.0}


def summary(path, *words, edit=lambda row: None):
    made = {}
    for case in planned("sweep=bench", *words).cases:
        for impl in case.impls:
            time_us = TIMES_US.get(impl.name, 40.0)
            row = rows.identity(case, impl) | {"status": "ok", "hardware": f"Some {case.device.name}"}
            row |= {"time_us": time_us, "call_us": time_us + 10, "repeats": 3, "gb_per_s": 50.0}
            row |= {"speedup": TIMES_US.get(case.baseline, 40.0) / time_us, "roof_fraction": 0.5}
            edit(row)
            made[rows.key_of(row)] = codec.encode(row)
    record = {"format_version": 1, "versions": {"torch": "9.1", "numba": "8", "fbgemm_gpu": "7"}}
    path.write_text(json.dumps(record | {"rows": list(made.values())}))
    return str(path)


def marked(page):
    return dict(re.findall(r"(?s)<!-- table: (\w+) -->(.*?)<!-- end -->", page.read_text()))


@pytest.fixture
def page(tmp_path):
    (tmp_path / "page.md").write_text(PAGE.read_text())
    return tmp_path / "page.md"


def test_every_table_of_the_page_is_one_that_is_regenerated():
    assert set(marked(PAGE)) == {*tables.TABLES, *OTHERS}
    assert "|" not in re.sub(r"(?s)<!-- table.*?<!-- end -->", "", PAGE.read_text())


def test_the_bench_sweep_fills_every_table(page, tmp_path, capsys):
    assert main([summary(tmp_path / "run.1.json"), "--page", str(page)]) == 0
    assert "kept" not in capsys.readouterr().err
    found = marked(page)
    assert {name for name, table in found.items() if "Some " not in table} == OTHERS
    calibration = "| 5,000 | half | `plain` | 10.0 µs | 40.0 µs | 25.0 µs | 2.50x | 20.0 µs | 1.75x | 50% |"
    assert calibration in found["calibration_gpu"]
    assert "| ConvNeXt-T | 3.00x | 3.00x | 3.00x | 3.00x |" in found["depthwise_models"]
    assert "Some cpu; torch 9.1, numba 8, fbgemm-gpu 7; the median of 3 repeats." in found["embeddings_cpu"]
    outside = [re.sub(r"(?s)<!-- table.*?<!-- end -->", "", one.read_text()) for one in (page, PAGE)]
    assert outside[0] == outside[1]


def test_a_table_that_lacks_a_time_is_kept_and_named(page, tmp_path, capsys):
    def make_wrong(row):
        if (row["op"], row["impl"]) == ("tbe", "numba"):
            row.update(status="wrong", reason="it differs")

    assert main([summary(tmp_path / "cpu.json", "only_on=cpu", edit=make_wrong), "--page", str(page)]) == 0
    changed = {name for name, table in marked(page).items() if table != marked(PAGE)[name]}
    assert changed == {name for name in tables.TABLES if name.endswith("_cpu")} - {"embeddings_cpu"}
    messages = capsys.readouterr().err
    assert "embeddings_cpu is kept as it was: numba for tbe default on cpu is wrong: it differs" in messages
    assert "mlps is kept as it was: no run has dense" in messages


def test_rows_that_were_measured_otherwise_fill_no_table(page, tmp_path, capsys):
    run = summary(tmp_path / "hot.json", "only_on=cuda", "timing.cache=hot")
    assert main([run, "--page", str(page)]) == 2
    assert "these runs fill no table" in capsys.readouterr().err
    assert page.read_text() == PAGE.read_text()


def test_commands_are_timed_unless_one_fails(page, monkeypatch, capsys):
    monkeypatch.setattr(commands, "REPEATS", 1)
    monkeypatch.setattr(commands, "COMMANDS", {"--version": 0, "op=hbcc": 0})
    assert main(["--commands", "--page", str(page)]) == 2
    assert "`op=hbcc` ended with status 2" in capsys.readouterr().err
    monkeypatch.setattr(commands, "COMMANDS", {"list hbc": 0})
    assert main(["--commands", "--page", str(page)]) == 0
    assert re.search(r"\| `python -m runner list hbc` \| [\d.]+ s \|", marked(page)["commands"])


def test_a_later_run_wins_row_by_row(page, tmp_path):
    def faster(row):
        if row["impl"] == "numba":
            row.update(time_us=5.0, speedup=5.0)

    earlier, later = (
        summary(tmp_path / "a.json"),
        json.loads(Path(summary(tmp_path / "b.json", edit=faster)).read_text()),
    )
    later["rows"] = [row for row in later["rows"] if row["variant"] == "plain"]
    (tmp_path / "b.json").write_text(json.dumps(later))
    assert main([earlier, str(tmp_path / "b.json"), "--page", str(page)]) == 0
    assert "| 5,000 | half | `plain` | 5.00 µs |" in marked(page)["calibration_gpu"]
    assert "| 5,000 | half | `generic` | 10.0 µs |" in marked(page)["calibration_gpu"]


def test_a_whole_model_has_a_line_for_each_step_and_a_gpu_both_of_its_times():
    def row(variant, impl, call_us, time_us):
        shape = {"model": "net", "layout": "NHWC", "batch": 8}
        return locals() | {"dtype": "half", "clock": "events"}

    steps = [row("inference", "torch", 9e3, 8e3), row("inference", "converted", 9e3, 4e3)]
    steps += [row("training", "torch", 3e4, 3e4), row("training", "converted", 2e4, 1e4)]
    assert [" ".join(line.values()) for line in models.TIMED["vision"](steps)] == [
        "`training` `net` NHWC 8 half 30.0 ms 1.50x 3.00x",
        "`inference` `net` NHWC 8 half 9.00 ms 1.00x 2.00x",
    ]
