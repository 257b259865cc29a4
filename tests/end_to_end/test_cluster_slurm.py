import json
import platform
import signal

import pytest

import runner
from runner.system.cpu import available_cores
from tests.support import slurm as slurm_support
from tests.support.cluster import (
    COMMON,
    LOGGED,
    assert_took_turns,
    ended,
    held,
    log,
    record,
    require_submitit,
    started,
    stored,
    whole,
)
from tests.support.command import opsweep, wait_for

pytestmark = pytest.mark.xdist_group("slurm")
ON_SLURM = [*LOGGED, "device=cpu", "hydra/launcher=submitit_slurm"]


@pytest.fixture(scope="module")
def cluster():
    require_submitit()
    with slurm_support.running() as running:
        yield running


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.clear()


def test_jobs_that_share_a_node_take_turns_and_end_in_one_table(slurm, tmp_path):
    outcome = opsweep(tmp_path, *ON_SLURM, "dtype=float,double", "repeats=2", env=slurm.env)

    assert outcome.code == 0, outcome.err
    assert outcome.out.count("roof\n") == 1
    assert stored(tmp_path) == whole(*[(dtype, n) for dtype in ("float", "double") for n in (1, 2)] * 2)
    assert len((tmp_path / "run" / "rows.jsonl").read_text().splitlines()) == 16
    rows = runner.load(tmp_path / "run" / "results.csv")
    assert (len(rows), set(rows["repeats"]), set(rows["machine"])) == (8, {2}, {platform.node()})
    assert {json.loads(params)["threads"] for params in rows["params"]} == {1}
    assert len({job for _, _, job, *_ in log(tmp_path)} - {"-"}) == 4
    assert_took_turns(tmp_path, workers=4)
    found = record(tmp_path)
    assert found["machine"]["devices"] == {"cpu": rows["hardware"][0]}
    assert found["ceilings"]["cpu, 1 threads"]["copy_gb_per_s"] > 0
    assert found["machines"] == {platform.node(): found["machine"] | {"ceilings": found["ceilings"]}}

    again = opsweep(tmp_path, "resume", "run", env=slurm.env)
    assert (again.code, again.out) == (0, outcome.out)
    assert "Submitted" not in again.err


def test_a_failed_row_in_any_job_fails_the_command(slurm, tmp_path):
    one_by_one = "hydra.sweeper.max_batch_size=1"
    outcome = opsweep(tmp_path, *ON_SLURM, "dtype=double,float", "impl=wrong", one_by_one, env=slurm.env)
    assert outcome.code == 1, outcome.err
    assert outcome.err.count("Submitted 1 job ") == 2
    assert "resume" not in outcome.err
    assert [status for *_, status in stored(tmp_path)] == ["wrong", "wrong", "ok", "ok"]


def test_a_sweep_files_parts_find_their_own_devices_and_cores(slurm, tmp_path):
    outcome = opsweep(tmp_path, *COMMON, "sweep=cards", env=slurm.env)

    assert outcome.code == 0, outcome.err
    assert "card differs between the machines" in outcome.err
    rows = runner.load(tmp_path / "run").query("impl == 'first'").sort_values("dtype")
    assert list(rows["hardware"]) == ["New, 2", "Old"]
    cores = min(2, available_cores())
    assert [json.loads(params)["threads"] for params in rows["params"]] == [1, cores]
    assert set(record(tmp_path)["ceilings"]) == {"card (Old)", "card (New, 2)"}
    jobs = ",".join({job for _, _, job, *_ in log(tmp_path)})
    asked = slurm.call("squeue", "--noheader", "--states=all", f"--jobs={jobs}", "--format=%P,%l")
    assert sorted(asked.split()) == ["main,20:00", "other,20:00"]


@pytest.mark.parametrize(
    ("how", "cause"),
    [([], "was cancelled"), (["--signal=KILL", "--full"], "was "), (["--signal=USR2"], "ran out of time")],
    ids=["cancelled", "killed", "warned_of_its_time_limit"],
)
def test_a_job_that_slurm_ends_keeps_its_rows_and_resume_completes_it(slurm, tmp_path, how, cause):
    (hold := tmp_path / "hold-float32-2").touch()
    with started(
        tmp_path, *ON_SLURM, "dtype=float,double", "hydra.launcher.timeout_min=9", env=slurm.env
    ) as command:
        slurm.call("scancel", *how, job := held(hold).slurm_id)
        outcome = ended(command, tmp_path)

    assert outcome.code == 1, outcome.err
    assert "1 job did not finish" in outcome.err
    assert f"Slurm job {job} {cause}" in outcome.err
    assert "6 rows are stored; to go on: python -m runner resume run" in outcome.err
    assert "Traceback" not in outcome.err
    assert stored(tmp_path) == whole(("float", 1), ("double", 1), ("double", 2))

    before = len(log(tmp_path))
    resumed = opsweep(tmp_path, "resume", "run", env=slurm.env | {"SBATCH_EXCLUSIVE": "exclusive"})

    assert resumed.code == 0, resumed.err
    assert stored(tmp_path) == whole(("float", 1), ("float", 2), ("double", 1), ("double", 2))
    assert {(job != "-", *case) for _, _, job, *case in log(tmp_path)[before:]} == {
        (True, "torch.float32", "2")
    }
    assert len(set(runner.load(tmp_path / "run")["params"])) == 1  # though the second job had more cores


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_cancels_running_and_waiting_jobs(slurm, tmp_path, number):
    (hold := tmp_path / "hold-float32-2").touch()
    args = [*ON_SLURM, "dtype=float,double", "hydra.launcher.array_parallelism=1"]
    with started(tmp_path, *args, env=slurm.env) as command:
        held(hold)
        command.send_signal(number)
        outcome = ended(command, tmp_path)
        wait_for(lambda: not slurm.queue())

    assert outcome.code == 128 + number
    assert "Cancelled Slurm job" in outcome.err
    assert "resume run" in outcome.err
    assert "n=1" in outcome.out
    assert stored(tmp_path) == whole(("float", 1))


def test_jobs_outlive_a_killed_command_and_resume_gathers_them(slurm, tmp_path):
    (hold := tmp_path / "hold-float32-2").touch()
    with started(tmp_path, *ON_SLURM, env=slurm.env) as command:
        job = held(hold).slurm_id
        wait_for(lambda: record(tmp_path)["slurm_jobs"])
        command.kill()
        command.wait()
        assert stored(tmp_path) == whole(("float", 1))
        opsweep(tmp_path, "resume", "run", env=slurm.env).assert_refused("still being", f"scancel {job}")
    wait_for(lambda: not slurm.queue())

    outcome = opsweep(tmp_path, "resume", "run", env=slurm.env)

    assert outcome.code == 0, outcome.err
    assert "Submitted" not in outcome.err
    assert stored(tmp_path) == whole(("float", 1), ("float", 2))
    assert record(tmp_path)["machine"]["name"] == platform.node()


def test_a_job_that_cannot_start_is_named_with_slurms_reason(slurm, tmp_path):
    with started(tmp_path, *ON_SLURM, "hydra/launcher=closed", env=slurm.env) as command:
        assert "Submitted" in command.stderr.readline()
        assert "PartitionDown" in command.stderr.readline()
        slurm.clear()
        outcome = ended(command, tmp_path)
    assert outcome.code == 1
    assert "was cancelled" in outcome.err


def test_a_device_that_no_node_has_is_an_error(slurm, tmp_path):
    outcome = opsweep(tmp_path, *ON_SLURM, "device=card", env=slurm.env)
    assert outcome.code == 2
    assert f"no card was found on {platform.node()}" in outcome.err
    assert "gpus_per_node" in outcome.err


@pytest.mark.parametrize(
    ("key", "words"), [("partition=nowhere", "nvalid partition"), ("gpus_per_node=1", "Invalid generic")]
)
def test_a_refused_submission_says_why_and_leaves_no_run(slurm, tmp_path, key, words):
    outcome = opsweep(tmp_path, *ON_SLURM, f"hydra.launcher.{key}", env=slurm.env)
    outcome.assert_refused("Slurm refused", words, "hydra.launcher")
    assert not list(tmp_path.iterdir())
