import importlib.util
import json
import os
import pty
import subprocess
import sys

import pytest
import torch

from tests.support.command import COMMAND, ROOT, environment, opsweep, quickly, spawned

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
CONTRACT = """op variant shape dtype device impl params status reason time_us ci_low_us ci_high_us mean_us
    call_us samples speedup gb_per_s tflop_per_s roof_fraction max_error peak_bytes metrics notes machine"""


@pytest.fixture(scope="module")
def main_job(tmp_path_factory):
    return spawned(tmp_path_factory.mktemp("main"), "op=hbc", "dtype=half", "-m")


def test_every_variant_and_impl_is_measured(main_job):
    rows = main_job.rows
    assert main_job.code == 0, main_job.err
    assert set(CONTRACT.split()) <= set(rows.columns)
    assert set(rows["variant"]) == {"plain", "by_feature", "generic"}
    assert set(rows["impl"]) == {"numba", "torch", "fbgemm"}
    assert set(rows["device"]) == {"cpu", *["cuda"] * torch.cuda.is_available()}
    ours = rows[rows["impl"] != "fbgemm"]
    assert set(ours["status"]) == {"ok"}
    assert ((ours["ci_low_us"] <= ours["time_us"]) & (ours["time_us"] <= ours["ci_high_us"])).all()
    assert (ours[["call_us", "gb_per_s", "roof_fraction", "speedup"]] > 0).all(axis=None)
    assert (ours["peak_bytes"] >= 5000 * (2 + 8)).all()


def test_piped_output_is_one_plain_table_of_100_columns(main_job):
    table = main_job.out.split("\n\n")[0].splitlines()
    assert "\x1b" not in main_job.out + main_job.err
    assert max(map(len, table)) <= 100
    assert table[0].split()[-4:] == ["numba", "torch", "fbgemm", "roof"]
    assert sum(line.startswith("by_feature") for line in table) == main_job.rows["device"].nunique()


def test_the_run_records_how_it_was_made(main_job):
    record = json.loads((main_job.run / "run.json").read_text())
    assert (record["format_version"], record["command"]) == (2, ["op=hbc", "dtype=half", "-m"])
    assert record["jobs"][0]["shape"]["num_logits"] == 5000
    assert record["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert all(one["copy_gb_per_s"] > 0 < one["half_tflop_per_s"] for one in record["ceilings"].values())
    assert {"results.csv", "rows.jsonl", "summary.json"} <= set(os.listdir(main_job.run))


def test_a_multirun_ends_in_one_table_without_duplicates(tmp_path):
    swept = ["dtype=half,float", "shape=tiny,default", "shape.num_bins=16", "shape.num_segments=3"]
    outcome = quickly(
        tmp_path, "op=hbc", "variant=plain", "-m", "impl=numba,torch", *swept, "shape.num_logits=10,1e3"
    )
    outcome.assert_all_ok()
    assert len(outcome.rows) == len((outcome.run / "rows.jsonl").read_text().splitlines()) == 8
    assert outcome.out.count("numba   ") == 1


def test_a_named_sweep_yields_to_the_command_and_auto_says_that_it_found_no_gpu(tmp_path):
    outcome = opsweep(tmp_path, "sweep=smoke", "dtype=double", "variant=plain,restore,default", env=NO_GPU)
    assert outcome.code == 0, outcome.err
    assert "no GPU was found" in outcome.err
    assert set(outcome.rows["dtype"]) == {"double"}
    assert outcome.row("fbgemm", variant="plain")["status"] == "skipped"
    assert set(outcome.rows.query("op in ['quantize', 'tbe']")["status"]) == {"skipped"}


def test_the_compiled_form_is_right(tmp_path, device):
    quickly(
        tmp_path, "op=hbc", "dtype=half", "variant=generic", "impl=compiled", device=device
    ).assert_all_ok()


def test_cuda_without_a_gpu_is_one_line_and_leaves_no_run(tmp_path):
    opsweep(tmp_path, "op=hbc", "device=cuda", env=NO_GPU).assert_refused("device=cuda", "no GPU")
    assert not list(tmp_path.glob("outputs/*"))


def test_an_absent_peer_says_what_to_install_and_skips_alone_are_not_a_success(tmp_path):
    absent = "op.variants.plain.impls.fbgemm.needs.packages=[not_fbgemm]"
    outcome = quickly(tmp_path, "op=hbc", "dtype=half", "variant=plain", "impl=fbgemm", absent)
    assert (outcome.code, outcome.row("fbgemm")["status"]) == (2, "skipped")
    assert "pip install fbgemm-gpu-cpu" in outcome.out


def test_a_terminal_gets_a_progress_bar_and_colour(tmp_path):
    ours, theirs = pty.openpty()
    args = ["op=hbc", "dtype=half", "device=cpu", "impl=numba,torch", "timing=quick"]
    env = environment(TERM="xterm", COLUMNS="100", NO_COLOR="")
    with subprocess.Popen([*COMMAND, *args], cwd=tmp_path, env=env, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        screen = b""
        while True:
            try:
                screen += os.read(ours, 4096)
            except OSError:
                break
    assert process.returncode == 0
    assert b"/3" in screen
    assert b"\x1b[1m" in screen


@pytest.mark.skipif(not importlib.util.find_spec("submitit"), reason="needs hydra-submitit-launcher")
def test_a_launcher_plugin_runs_the_jobs_into_the_same_run(tmp_path):
    outcome = quickly(tmp_path, "op=gated", "dtype=float,double", "hydra/launcher=submitit_local", "-m")
    outcome.assert_all_ok()
    assert len(outcome.rows) == 16
    assert len({line.split()[1] for line in (tmp_path / "measured").read_text().splitlines()}) == 2


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["list"], ["hbc", "smoke", "precise"]),
        (["list", "hbc"], ["by_feature", "(compiled)", "num_logits=16777216"]),
        (["--help"], ["compare OLD NEW", "shape/hbc"]),
        (["--hydra-help"], ["--multirun"]),
        (["op=hbc", "--cfg", "job", "shape=large", "dtype=fp16"], ["num_logits: 16777216", "torch: float16"]),
    ],
)
def test_the_command_describes_itself(tmp_path, args, words):
    outcome = spawned(tmp_path, *args)
    assert outcome.code == 0, outcome.err
    assert [word for word in words if word not in outcome.out] == []
    assert not list(tmp_path.iterdir())


def test_tab_completion_knows_the_groups(tmp_path):
    outcome = opsweep(tmp_path, "-sc", "query=bash", env={"COMP_LINE": "opsweep timing=q"})
    assert outcome.out.split() == ["timing=quick"]


def test_no_arguments_give_the_usage(tmp_path):
    outcome = opsweep(tmp_path)
    assert (outcome.code, outcome.err[:6]) == (2, "usage:")


def test_the_parent_never_imports_torch(tmp_path):
    script = "import sys, runner.cli; code = runner.cli.main(); sys.exit(code or 'torch' in sys.modules)"
    args = ["--config-dir", ROOT / "examples", "op=softmax", "shape.rows=2", "device=cpu", "timing=quick"]
    assert (
        subprocess.run([sys.executable, "-c", script, *args], cwd=tmp_path, env=environment()).returncode == 0
    )
