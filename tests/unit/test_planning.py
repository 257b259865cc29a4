import dataclasses

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl

from runner import UsageError
from runner.core.case import Call, Impl
from runner.execution.project import Project
from runner.execution.session import Session
from tests.support.command import opsweep, quickly, write
from tests.support.planning import planned, worker

OP = {"op/mine.yaml": "inputs: [{size: [n]}]\nimpls: {only: torch.neg}"}


@pytest.fixture
def composed(monkeypatch):
    """The overrides of each config that Hydra composes."""
    calls, load = [], ConfigLoaderImpl.load_configuration

    def counting(self, config_name, overrides, *args, **kwargs):
        calls.append(overrides)
        return load(self, config_name, overrides, *args, **kwargs)

    monkeypatch.setattr(ConfigLoaderImpl, "load_configuration", counting)
    return calls


def test_each_job_is_composed_once(tmp_path, composed):
    words = "op=mine", "shape.n=1,2", "seed=1,2", "dtype=half,float", "repeats=2", "timing.iters=1"
    quickly(write(tmp_path, OP), *words, config=tmp_path).assert_all_ok()
    assert len(composed) == 4


def test_the_values_of_a_shape_field_go_round_hydra(tmp_path, composed):
    cases = planned("op=mine", "device=cpu", "shape.n=range(1,10001)", config=write(tmp_path, OP)).cases
    assert [case.shape["n"] for case in cases] == list(range(1, 10001))
    assert composed == [["op='mine'", "device='cpu'"]]


@pytest.mark.parametrize(
    "swept", ["seed=range(0,9000)", "timing.iters=range(1,9001)", "+op.rtol=range(0,9000)"]
)
def test_a_sweep_over_the_limit_is_refused_after_one_job(tmp_path, composed, swept):
    with pytest.raises(UsageError, match="108,000 cases"):
        planned("op=mine", "device=cpu", swept, "shape.n=range(1,13)", config=write(tmp_path, OP))
    assert len(composed) == 1


def test_a_shape_field_takes_every_spelling(tmp_path):
    write(tmp_path, {"op/mine.yaml": "fields: {a: x}\ninputs: [{field: a}]\nimpls: {only: torch.neg}"})

    def values(typed):
        return [
            case.shape["a"]
            for case in planned("op=mine", "device=cpu", "seed=7", typed, config=tmp_path).cases
        ]

    assert values("shape.a='x,y',None,null,true,1e6,0.5,[1,'z'],{k:'v'}") == [
        "x,y", None, True, 1000000, 0.5, [1, "z"], {"k": "v"},
    ]  # fmt: skip
    assert values("shape.a=${seed}") == [7]
    assert values("shape.grid.a=[1,2]") == [1, 2]
    assert "- 2" in opsweep(tmp_path, "-cd", ".", "op=mine", "shape.a=1,2", "--cfg", "job").out


def test_hydras_callbacks_and_environment_reach_the_jobs(tmp_path, monkeypatch):
    module = """
        import os, pathlib
        from hydra.experimental.callback import Callback

        class Noting(Callback):
            def on_job_end(self, config, job_return, **more):
                pathlib.Path("noted").touch()

        def skip(case):
            return None if os.environ.get("WANTED") == "yes" else "it is not set"
    """
    write(tmp_path, OP | {"noting.py": module})
    monkeypatch.syspath_prepend(tmp_path)
    words = "+hydra.callbacks.noting._target_=noting.Noting", "+hydra.job.env_set.WANTED=yes"
    quickly(tmp_path, "op=mine", "shape.n=1", "+op.skip=noting.skip", *words, config=tmp_path).assert_all_ok()
    assert (tmp_path / "noted").exists()


def test_a_session_takes_a_case_and_returns_its_rows_with_no_folder():
    [case] = planned(
        "op=softmax", "device=cpu", "shape.rows=2", "shape.cols=3", "dtype=float", "timing.iters=1"
    ).cases
    impl = Impl("mine", Call(lambda x: -x), Call("torch.neg"))
    [row] = Session(worker(), Project()).measure(dataclasses.replace(case, impls=(impl,)))
    assert (row["status"], row["shape"], row["params"]["cache"]) == ("ok", {"cols": 3, "rows": 2}, "hot")
