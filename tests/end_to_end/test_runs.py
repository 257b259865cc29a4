import json
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import runner
from runner.results.store import Run
from tests.support.command import COMMAND, PROJECT, environment, opsweep, spawned, wait_for

GATED = ["--config-dir", str(PROJECT), "op=gated", "device=cpu", "timing=quick"]


def is_alive(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


def measured(folder):
    return [tuple(map(int, line.split())) for line in (folder / "measured").read_text().splitlines()]


@pytest.fixture
def held(tmp_path):
    """A sweep of four cases whose worker is stuck in the third."""
    (tmp_path / "hold").write_text("3")
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*COMMAND, *GATED, "out=run"], cwd=tmp_path, env=environment(),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options,
    ) as process:  # fmt: skip
        wait_for((tmp_path / "worker").exists)
        yield process
        process.kill()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    outcome = opsweep(tmp_path_factory.mktemp("finished"), *GATED, "repeats=2", isolate=True)
    outcome.assert_all_ok()
    return outcome


@pytest.fixture
def copy(finished, tmp_path):
    run = Run(Path(shutil.copytree(finished.run, tmp_path / "run")))
    run.save_record(run.record() | {"folder": str(tmp_path)})
    return run


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_a_signal_keeps_finished_rows_and_ends_the_worker(held, tmp_path, number):
    held.send_signal(number)
    out, err = held.communicate()

    wait_for(lambda: not is_alive((tmp_path / "worker").read_text()))
    assert list(runner.load(tmp_path / "run")["status"]) == ["ok"] * 4
    if number != signal.SIGKILL:
        assert held.returncode == 128 + number
        assert "n=2" in out
        assert "resume run" in err
        assert "Traceback" not in err


def test_resume_waits_its_turn_and_measures_only_what_is_missing(held, tmp_path):
    opsweep(tmp_path, "resume", "run").assert_refused("still being measured")
    held.kill()
    held.wait()
    (tmp_path / "hold").unlink()
    rows = tmp_path / "run" / "rows.jsonl"
    lines = rows.read_text().splitlines(keepends=True)
    rows.write_text("".join(lines[:3]) + lines[3][:50])
    assert len(runner.load(tmp_path / "run")) == 3

    outcome = opsweep(tmp_path / "run", "resume", ".", isolate=True)

    assert outcome.code == 0, outcome.err
    assert [n for n, _ in measured(tmp_path)] == [1, 2, 2, 3, 4]
    assert rows.read_text().splitlines(keepends=True)[:3] == lines[:3]
    assert len(rows.read_text().splitlines()) == len(runner.load(tmp_path / "run")) == 8


def test_resuming_a_whole_run_measures_nothing(copy, tmp_path):
    before = (copy.folder / "rows.jsonl").read_bytes()
    assert opsweep(tmp_path, "resume", "run").code == 0
    assert (copy.folder / "rows.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda record: record["versions"].update(torch="1.0"), "torch was 1.0"),
        (lambda record: record["machine"]["devices"].update(cpu="Abacus"), "cpu was Abacus"),
        (lambda record: record.update(format_version=99), "format 99"),
    ],
)
def test_resume_refuses_another_machine_or_versions(copy, tmp_path, edit, words):
    edit(record := copy.record())
    copy.save_record(record)
    opsweep(tmp_path, "resume", "run").assert_refused(words)


def test_a_damaged_line_in_the_middle_is_reported(copy, tmp_path):
    rows = copy.folder / "rows.jsonl"
    rows.write_text("{oops\n" + rows.read_text())
    opsweep(tmp_path, "report", "run").assert_refused("rows.jsonl:1")


def test_repeats_use_fresh_workers_and_merge_into_one_row(finished):
    assert len({pid for _, pid in measured(finished.folder)}) == 2
    each = runner.load(finished.run, repeats=True)
    assert (len(each), len(finished.rows)) == (16, 8)
    first = each[(each["shape"] == '{"n": 1}') & (each["impl"] == "first")]
    row = finished.row("first", shape='{"n": 1}')
    assert row["time_us"] == pytest.approx(first["time_us"].median())
    assert row["samples"] == first["raw_us"].map(len).sum()
    assert json.loads(row["each_repeat"])["time_us"] == first["time_us"].tolist()


@pytest.mark.parametrize("name", ["summary.json", "results.csv"])
def test_the_small_files_hold_the_same_rows(finished, name):
    small = runner.load(finished.run / name)
    assert small["params"].tolist() == finished.rows["params"].tolist()
    assert small["time_us"].tolist() == pytest.approx(finished.rows["time_us"].tolist())


def test_report_shows_the_table_again(finished):
    assert opsweep(finished.folder, "report", "outputs/latest").out == finished.out


def test_an_out_that_holds_a_run_or_cannot_be_written_is_refused(copy, tmp_path):
    before = (copy.folder / "rows.jsonl").read_bytes()
    opsweep(tmp_path, *GATED, "out=run").assert_refused("already holds a run")
    opsweep(tmp_path, *GATED, "out=run/run.json/inner").assert_refused("cannot write", "run.json")
    assert (copy.folder / "rows.jsonl").read_bytes() == before
    assert not (tmp_path / "measured").exists()


def test_runs_that_start_in_the_same_second_get_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({Run.create(None).folder for _ in range(5)}) == 5


def test_two_commands_at_once_do_not_collide(tmp_path):
    both = [subprocess.Popen([*COMMAND, *GATED], cwd=tmp_path, env=environment()) for _ in range(2)]
    assert [process.wait() for process in both] == [0, 0]
    assert [len(runner.load(run)) for run in (tmp_path / "outputs").glob("2*")] == [8, 8]


def test_a_full_disk_is_a_clear_error_and_the_run_can_be_resumed(tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))

    folder = "a b,ü=${x}"
    full = spawned(tmp_path, *GATED, "shape.n=range(1,21)", f"out={folder}", preexec_fn=limit_files)
    full.assert_refused("cannot write", "rows.jsonl", "resume")
    assert 0 < len(runner.load(tmp_path / folder)) < 40
    assert opsweep(tmp_path, "resume", folder).code == 0
    assert len(runner.load(tmp_path / folder)) == 40
