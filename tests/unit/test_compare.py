import json
import subprocess
import sys

import pytest

from tests.support.command import PROJECT, ROOT, environment, opsweep

STEADY = [1.0, 1.004, 0.996, 1.002, 0.998]
SHAKY = [1.0, 1.3, 0.8, 1.15, 0.9]


def row(impl, time_us=100.0, spread=STEADY, status="ok", device="cpu", hardware="Chip"):
    ok = status == "ok"
    repeats = {"time_us": [time_us * factor for factor in spread]} if ok and spread else {}
    return {
        "op": "mine", "variant": "default", "shape": '{"n": 8}', "dtype": "float", "device": device,
        "impl": impl, "label": impl, "params": "{}", "status": status, "reason": "" if ok else "its | reason",
        "time_us": time_us if ok else None, "peak_bytes": 10 * time_us if ok else None, "hardware": hardware,
        "each_repeat": json.dumps(repeats),
    }  # fmt: skip


@pytest.fixture
def compare(tmp_path):
    def run(old, new, *options, torch="2"):
        for name, rows, version in (("old.json", old, "2"), ("new.json", new, torch)):
            summary = {"format_version": 1, "versions": {"torch": version}, "rows": rows}
            (tmp_path / name).write_text(json.dumps(summary))
        return opsweep(tmp_path, "compare", "old.json", *options, "new.json")

    return run


def verdicts(outcome):
    return {one["impl"]: one["verdict"] for one in json.loads(outcome.out)["rows"]}


def test_an_interval_that_says_nothing_is_not_printed(compare):
    two = [row("mine", spread=[1.0, 2.0])]
    assert "too wide" in compare(two, two).out
    assert "% to +" in compare([row("mine")], [row("mine")]).out


@pytest.mark.parametrize("clock", ["cupti", "cupti + events"])
def test_one_clocks_time_is_never_judged_against_anothers(compare, clock):
    old, new = [row("mine", device="cuda")], [row("mine", 90, device="cuda") | {"clock": clock}]
    compare(old, new).assert_refused("timed by events in OLD", "measure the baseline again")
    assert compare(old, new, "--metric=peak_bytes").code == 0
    assert compare(old, [new[0] | {"clock": "events"}]).code == 0


def test_every_row_gets_a_verdict(compare):
    pairs = {
        "faster": (row("faster"), row("faster", 80)),
        "slower": (row("slower"), row("slower", 110)),
        "same": (row("same"), row("same", 102)),
        "unsure": (row("unsure", spread=SHAKY), row("unsure", 110, SHAKY)),
        "appeared": (None, row("appeared")),
        "vanished": (row("vanished"), None),
        "lost": (row("lost"), row("lost", status="skipped")),
        "failing": (row("failing"), row("failing", status="wrong")),
        "still failing": (row("still failing", status="crash"), row("still failing", status="crash")),
        "fixed": (row("fixed", status="oom"), row("fixed")),
    }
    old, new = ([one for one in side if one] for side in zip(*pairs.values(), strict=True))

    outcome = compare(old, new, "--format=json")

    assert verdicts(outcome) == {name: name for name in pairs}
    failing = {one["impl"] for one in json.loads(outcome.out)["rows"] if one["fails"]}
    assert (outcome.code, failing) == (1, {"slower", "vanished", "lost", "failing"})
    table = compare(old, new).out
    assert [name for name in pairs if table.count(name) < 2] == []
    assert max(map(len, table.split("\n\n")[0].splitlines())) <= 100


@pytest.mark.parametrize(
    ("options", "code"),
    [([], 1), (["--threshold=15%"], 0), (["--threshold=0.15"], 0), (["--threshold=8"], 1)],
)
def test_the_threshold_decides_what_matters(compare, options, code):
    assert compare([row("a")], [row("a", 110)], *options).code == code


def test_a_gpu_that_went_missing_does_not_pass(compare):
    assert compare([row("a"), row("a", device="cuda")], [row("a")]).code == 1


def test_nothing_in_common_is_an_error_that_says_why(compare):
    compare([row("a", device="cuda")], [row("a")]).assert_refused("nothing matched", "device is cuda in OLD")


def test_without_repeats_only_a_gross_change_is_called(compare):
    old, new = (
        [row(impl, time, None) for impl, time in side]
        for side in ([("a", 100), ("b", 100)], [("a", 130), ("b", 200)])
    )
    outcome = compare(old, new, "--format=json")
    assert verdicts(outcome) == {"a": "unsure", "b": "slower"}
    assert "repeats=N" in outcome.err


def test_unsure_fails_only_when_asked(compare):
    old, new = [row("a", spread=SHAKY)], [row("a", 110, SHAKY)]
    assert (compare(old, new).code, compare(old, new, "--fail-on", "unsure").code) == (0, 1)


def test_controls_take_the_machines_drift_out(compare):
    old = [row("mine", spread=SHAKY), row("control", 50, SHAKY)]
    drifted = compare(old, [row("mine", 200), row("control", 100)], "--impl=mine", "--format=json")
    assert (drifted.code, verdicts(drifted)["mine"]) == (0, "same")
    hidden = compare(old, [row("mine", 100), row("control", 40)], "--impl=mine", "--format=json")
    assert (hidden.code, verdicts(hidden)["mine"]) == (1, "slower")


def test_a_control_that_jumps_about_by_itself_does_not_hide_a_regression(compare):
    old, wild = [row("mine"), row("control", 500)], row("control", 500, [1, 5.7, 1.01, 6, 1])
    slower = compare(old, [row("mine", 125), wild], "--impl=mine")
    assert slower.code == 1
    assert "judged without the controls" in slower.out
    assert verdicts(compare(old, [row("mine"), wild], "--impl=mine", "--format=json"))["mine"] == "same"


def test_another_metric_can_be_judged(compare):
    outcome = compare([row("a", spread=None)], [row("a", 110, None)], "--metric=peak_bytes", "--format=json")
    assert verdicts(outcome) == {"a": "slower"}


def test_other_hardware_or_versions_give_a_warning(compare):
    outcome = compare([row("a")], [row("a", hardware="Other")], torch="3")
    assert outcome.code == 0
    assert "cpu was Chip and is Other" in outcome.err
    assert "torch was 2 and is 3" in outcome.err


def test_markdown_keeps_names_as_text(compare):
    outcome = compare([row("<b>|a")], [row("<b>|a", status="error")], "--format=markdown")
    assert r"| \<b\>\|a | 100 µs | error |" in outcome.out


@pytest.mark.parametrize(
    ("option", "words"), [("--impl=mien", "'mine'"), ("--metric=time", "'time_us'"), ("--threshold=x", "5%")]
)
def test_a_wrong_option_is_one_line(compare, option, words):
    compare([row("mine")], [row("mine")], option).assert_refused(words)


def test_a_file_of_another_kind_is_refused(tmp_path):
    (tmp_path / "notes.csv").write_text("a,b\n1,2\n")
    opsweep(tmp_path, "compare", "notes.csv", "notes.csv").assert_refused("notes.csv", "results.csv")


def test_make_regress_fails_on_code_that_became_far_slower(tmp_path):
    def make(target, seconds):
        args = f"ARGS=--config-dir {PROJECT} op=dawdle device=cpu timing=quick timing.iters=8"
        command = [
            "make",
            "-f",
            ROOT / "Makefile",
            target,
            f"PYTHON={sys.executable}",
            "SWEEP=",
            "REPEATS=1",
            args,
        ]
        env = environment(DAWDLE_S=seconds)
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    assert "make baseline" in make("regress", "0").stderr
    assert make("baseline", "0").returncode == 0
    assert opsweep(tmp_path, "compare", "outputs/baseline.json", "outputs/latest").code == 0
    slower = make("regress", "0.1")
    assert slower.returncode != 0
    assert "1 slower" in slower.stdout
