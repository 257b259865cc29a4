import re

import pytest

from runner import UsageError
from runner.config import command
from runner.config.catalog import Catalog
from tests.support.command import ROOT, write
from tests.support.planning import planned

SWEEPS = {
    "sweep/inner.yaml": "op: hbc\nseed: 1\nparts: [{device: cpu, dtype: half}, {device: cuda}, {}]",
    "sweep/outer.yaml": "seed: 2\nparts: [{sweep: [inner]}, {op: tbe, device: opencl}]",
    "sweep/round.yaml": "sweep: about",
    "sweep/about.yaml": "sweep: [inner, round]",
    "sweep/typo.yaml": "sweep: iner",
    "sweep/slip.yaml": "sweep: inner\ntiming: quik",
    "sweep/gpus.yaml": "op: hbc\ndevice: [cpu, 'cuda:1', 'cuda:2']\nrepeats: 5",
    "sweep/queued.yaml": "op: hbc\nrepeats: 2\nhydra/launcher: submitit_slurm\nhydra.launcher: {qos: low}",
}


@pytest.fixture
def jobs(tmp_path):
    write(tmp_path, SWEEPS)
    return lambda *words: [
        (job["op"]["name"], job["device"]["name"], job["seed"])
        for job in planned(*words, config=tmp_path).jobs
    ]


def test_a_sweep_includes_others_and_the_outer_keys_win(jobs):
    assert jobs("sweep=outer") == [
        ("hbc", "cpu", 2),
        ("hbc", "cuda", 2),
        ("hbc", "auto", 2),
        ("tbe", "opencl", 2),
    ]
    assert {seed for *_, seed in jobs("sweep=outer", "seed=3")} == {3}


@pytest.mark.parametrize(
    ("only_on", "devices"),
    [("cpu", ["cpu", "cpu"]), ("gpu:1", ["cuda:1", "cuda:1"]), ("opencl,cpu", ["cpu", "cpu", "opencl"])],
)
def test_only_on_drops_the_other_devices_parts(jobs, only_on, devices):
    assert [device for _, device, _ in jobs("sweep=outer", f"only_on={only_on}")] == devices


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sweep=round"], "round.yaml: the sweep includes itself: round > about > round"),
        (["sweep=typo"], "typo.yaml: unknown sweep 'iner'; did you mean 'inner'"),
        (["sweep=slip"], "slip.yaml > .*inner.yaml: unknown timing 'quik'"),
        (["op=hbc", "hydra.launcher=submitit_slurm"], "needs a slash: hydra/launcher=submitit_slurm"),
        (["op=hbc", "hydra/launcher=null"], "hydra/launcher=basic measures on this machine"),
        (["sweep=inner", "only_on=opencl"], "only_on leaves nothing to measure"),
        (["sweep=inner", "only_on=auto"], "only_on takes devices"),
        (["sweep=inner", "only_on=cdua"], "did you mean 'cuda'"),
    ],
)
def test_a_mistake_is_named(jobs, words, message):
    with pytest.raises(UsageError, match=message):
        jobs(*words)


def test_only_on_keeps_the_numbers_of_a_parts_devices(jobs):
    assert [device for _, device, _ in jobs("sweep=gpus", "only_on=cuda")] == ["cuda:1", "cuda:2"]


def test_the_most_repeats_of_any_part_hold_for_the_run(tmp_path):
    catalog = Catalog([write(tmp_path, SWEEPS)])
    assert command.parse(["sweep=gpus,queued"], catalog).repeats == 5
    assert command.parse(["sweep=gpus,queued", "repeats=1"], catalog).repeats == 1


def test_a_clusters_sweep_can_be_run_without_its_launcher(jobs):
    assert jobs("sweep=queued", "hydra/launcher=basic") == [("hbc", "auto", 0)]


@pytest.mark.parametrize("parts", ["[{seed: 1}, {seed: 2, dtype: double}]", "[{}, {impl: torch}]"])
def test_parts_whose_rows_differ_already_or_are_the_same_work_get_no_further_key(tmp_path, parts):
    write(tmp_path, {"sweep/both.yaml": f"op: hbc\ndtype: half\nparts: {parts}"})
    assert {key for case in planned("sweep=both", config=tmp_path).cases for key in case.settings} == {
        "threads",
        "cache",
    }


def test_smoke_has_every_op_and_variant(tmp_path):
    catalog = Catalog()
    cases = planned("sweep=smoke", config=tmp_path).cases
    written = {
        (op, variant)
        for op in catalog.options("op")
        for variant in catalog.read("op", op).get("variants", ["default"])
    }
    assert {(case.op, case.variant) for case in cases} == written


def test_every_built_in_sweep_has_a_make_target():
    named = re.findall(r"(?:(?<!examples )sweep=|SWEEP \?= )(\w+)", (ROOT / "Makefile").read_text())
    assert set(named) == set(Catalog().options("sweep"))
