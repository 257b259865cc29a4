"""Launchers on one machine, and the mistakes that need no Slurm to be found."""

import os
import signal

import pytest
import torch

from tests.support.cluster import (
    LOGGED,
    assert_took_turns,
    ended,
    held,
    require_submitit,
    started,
    stored,
    whole,
)
from tests.support.command import environment, opsweep, spawned, write

LOCALLY = [*LOGGED, "hydra/launcher=submitit_local"]


@pytest.fixture(autouse=True)
def _plugin():
    require_submitit()


def test_jobs_take_turns_on_a_device_and_on_its_host(tmp_path):
    outcome = opsweep(tmp_path, *LOCALLY, "device=card,cpu", "dtype=float,double", env={"CARD": "Only"})
    assert outcome.code == 0, outcome.err
    assert len(stored(tmp_path)) == 16
    assert_took_turns(tmp_path, workers=4)


def test_a_signal_ends_the_jobs_and_resume_launches_them_again(tmp_path):
    (hold := tmp_path / "hold-float32-2").touch()
    with started(tmp_path, *LOCALLY, "device=cpu") as command:
        worker = held(hold).worker
        command.send_signal(signal.SIGTERM)
        outcome = ended(command, tmp_path)
        with pytest.raises(ProcessLookupError):
            os.kill(worker, 0)
    assert outcome.code == 128 + signal.SIGTERM
    assert stored(tmp_path) == whole(("float", 1))

    assert opsweep(tmp_path, "resume", "run").code == 0
    assert stored(tmp_path) == whole(("float", 1), ("float", 2))
    assert (tmp_path / "run" / "launched" / "0.2").is_dir()


def test_a_mistake_that_only_a_job_can_find_is_reported(tmp_path):
    outcome = opsweep(tmp_path, *LOCALLY, "device=cpu", "op.reference=torch.nge")
    assert outcome.code == 2
    assert "logged.yaml" in outcome.err
    assert "torch.nge" in outcome.err


def test_a_missing_plugin_names_the_extra(tmp_path):
    hidden = write(tmp_path / "hidden", {"hydra_plugins/__init__.py": ""})
    env = {"PYTHONPATH": os.pathsep.join([str(hidden), environment()["PYTHONPATH"]])}
    outcome = spawned(tmp_path, *LOGGED, "hydra/launcher=submitit_slurm", env=env)
    outcome.assert_refused("pip install hydra-submitit-launcher", "`slurm` extra")


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["hydra/launcher=submitit_slurm"], ["sbatch is not on the PATH", "login node"]),
        (["hydra/launcher=submitit_slrum"], ["did you mean 'submitit_slurm'"]),
        (["hydra.launcher.partition=gpu"], ["hydra/launcher=submitit_slurm"]),
        (["hydra/launcher=submitit_slurm", "hydra.launcher.partiton=gpu"], ["partiton"]),
        (["hydra/launcher=submitit_slurm", "hydra.launcher.timeout_min=long"], ["timeout_min", "long"]),
        (["hydra/launcher=submitit_slurm", "hydra.launcher.partition=a,b"], ["cannot be swept", "'a,b'"]),
        (["hydra/launcher=submitit_slurm", "hydra.launcher.nodes=2"], ["nodes must be 1"]),
        (["hydra/launcher=submitit_local", "out=100%a"], ["'%'", "another `out`"]),
    ],
)
def test_a_launcher_that_cannot_be_used_is_refused_before_a_run_is_made(tmp_path, args, words):
    opsweep(tmp_path, *LOGGED, *args, env={"PATH": str(tmp_path)}).assert_refused(*words)
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_launched_jobs_share_a_real_gpu(tmp_path):
    launcher = ["hydra/launcher=submitit_local", "hydra.launcher.gpus_per_node=1"]
    case = ["op=hbc", "variant=plain", "impl=numba", "dtype=half,float", "device=cuda", "timing=quick"]
    outcome = opsweep(tmp_path, *case, *launcher)
    outcome.assert_all_ok()
    assert list(outcome.rows["hardware"]) == [torch.cuda.get_device_name()] * 2
