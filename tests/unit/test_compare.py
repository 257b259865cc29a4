import json
import random
import subprocess
import sys

import pandas as pd
import pytest
from rich.cells import cell_len

from tests.support.command import PROJECT, ROOT, environment, opsweep

STEADY = [1.0, 1.004, 0.996, 1.002, 0.998]
UNEVEN = [1.0, 1.08, 0.93, 1.04, 0.96]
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
        "unsure": (row("unsure", spread=UNEVEN), row("unsure", 102, UNEVEN)),
        "suspect": (row("suspect", spread=SHAKY), row("suspect", 110, SHAKY)),
        "changed": (row("changed") | {"work": "a"}, row("changed") | {"work": "b"}),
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
    assert verdicts(outcome) == {"a": "suspect", "b": "slower"}
    assert "repeats=N" in outcome.err


def test_unsure_fails_only_when_asked(compare):
    old, new = [row("a", spread=UNEVEN)], [row("a", 102, UNEVEN)]
    assert (compare(old, new).code, compare(old, new, "--fail-on", "unsure").code) == (0, 1)


def test_controls_take_the_machines_drift_out(compare):
    old = [row("mine", spread=SHAKY), row("control", 50, SHAKY)]
    drifted = compare(old, [row("mine", 120), row("control", 60)], "--impl=mine", "--format=json")
    assert (drifted.code, verdicts(drifted)["mine"]) == (0, "same")
    hidden = compare(old, [row("mine", 100), row("control", 40)], "--impl=mine", "--format=json")
    assert (hidden.code, verdicts(hidden)["mine"]) == (1, "slower")


def test_a_control_that_jumps_about_by_itself_does_not_hide_a_regression(compare):
    old, wild = [row("mine"), row("control", 500)], row("control", 500, [1, 5.7, 1.01, 6, 1])
    slower = compare(old, [row("mine", 125), wild], "--impl=mine")
    assert slower.code == 1
    assert "judged without the controls" in slower.out
    assert verdicts(compare(old, [row("mine"), wild], "--impl=mine", "--format=json"))["mine"] == "same"


def times(impl, *values):
    return row(impl, 1, values) | {"time_us": sorted(values)[len(values) // 2], "repeats": len(values)}


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ([200] * 5, [280, 280, 280, 280, 700], 1),
        ([200, 201, 199, 202, 900], [280, 281, 279, 282, 278], 1),
        ([200] * 5, [280, 280, 280, 280, 20], 1),
        ([200, 201, 700], [280, 281, 282], 3),
        ([200, 700], [280, 281], 3),
        ([200], [286], 3),
        ([200, 120, 330], [200, 340, 110], 3),
        ([200, 201, 199, 202, 198], [200, 201, 199, 202, 700], 0),
    ],
)
def test_one_outlier_neither_hides_a_regression_nor_makes_one(compare, old, new, code):
    outcome = compare([times("a", *old)], [times("a", *new)])
    assert (outcome.code, "Passed" in outcome.out) == (code, code == 0)
    assert ("more repeats" in outcome.out) == (code == 3)


@pytest.mark.parametrize("seed", range(20))
def test_one_slower_row_among_a_hundred_never_passes_with_three_repeats(compare, seed):
    noise = random.Random(seed)

    def run(first):
        return [
            times(f"k{n}", *(noise.gauss(first if n == 0 else 100, 1) for _ in range(3))) for n in range(100)
        ]

    assert (compare(run(100), run(125)).code in (1, 3), compare(run(100), run(100)).code) == (True, 0)


@pytest.mark.parametrize(("mine", "control"), [(300, 150), (100, 150), (30, 15)])
def test_a_large_move_of_the_controls_does_not_pass(compare, mine, control):
    outcome = compare(
        [row("mine"), row("control", 50)], [row("mine", mine), row("control", control)], "--impl=mine"
    )
    assert (outcome.code, "drifted: its controls moved" in outcome.out) == (3, True)


def test_the_footer_gives_what_the_controls_took_out(compare):
    old = [times("mine", 100, 100, 130, 100, 160), times("control", 50, 50, 65, 50, 80)]
    new = [times("mine", 120, 125, 122, 180, 121), times("control", 51, 62, 60, 90, 66)]
    mine = json.loads(compare(old, new, "--impl=mine", "--format=json").out)["rows"][0]
    assert mine["new"]["value"] / mine["old"]["value"] == pytest.approx(mine["ratio"] * mine["drift"])
    assert f"moved by {mine['drift'] - 1:+.1%};" in compare(old, new, "--impl=mine").out


def test_a_summary_of_format_1_whose_rows_lack_repeats_is_unfinished(compare):
    whole, cut = [times("a", 9, 9, 9), times("b", 9, 9, 9)], [times("a", 9, 9), times("b", 9)]
    for old, new, side in ((whole, cut, "NEW"), (cut, whole, "OLD")):
        outcome = compare(old, new)
        assert (outcome.code, f"{side} is unfinished" in outcome.out) == (3, True)


@pytest.mark.parametrize(
    "damaged", ["5", "[]", '["x", 1]', "[0, 100]", "[-3, 100]", "[null, 100]", "[NaN, 1]", "[9]"]
)
def test_damaged_repeats_are_an_error(compare, damaged):
    new = times("a", 100, 100) | {"each_repeat": f'{{"time_us": {damaged}}}'}
    compare([times("a", 100, 100)], [new]).assert_refused("new.json: row 1", "each_repeat")


@pytest.mark.parametrize(
    ("options", "words"),
    [({"sep": ";", "decimal": ","}, "semicolons"), ({"sep": "\t"}, "tabs"), ({"decimal": ","}, "comma")],
)
def test_a_csv_file_that_a_spreadsheet_saved_gives_the_same_result_or_the_cause(tmp_path, options, words):
    pd.DataFrame([row("a", 150.5)]).to_csv(tmp_path / "new.csv")
    pd.DataFrame([row("a", 99.5) | {"status": "OK"}]).to_csv(
        tmp_path / "old.csv", encoding="utf-8-sig", index=False
    )
    assert "1 slower" in opsweep(tmp_path, "compare", "old.csv", "new.csv").out
    pd.DataFrame([row("a", 99.5)]).to_csv(tmp_path / "old.csv", **options)
    opsweep(tmp_path, "compare", "old.csv", "new.csv").assert_refused("old.csv", words)
    pd.DataFrame([row("a") | {"status": "okay"}]).to_csv(tmp_path / "old.csv")
    opsweep(tmp_path, "compare", "old.csv", "new.csv").assert_refused("unknown status 'okay'")


def test_a_long_table_has_every_row_in_line(compare):
    rows = [row(f"日本{n}") for n in range(600)]
    lines = [line for line in compare(rows, rows).out.splitlines() if "日本" in line]
    assert (len(lines), len({cell_len(line) for line in lines})) == (600, 1)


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
    opsweep(tmp_path, "compare", "outputs/baseline.json", "outputs/latest").assert_refused("the same run")
    slower = make("regress", "0.1")
    assert slower.returncode != 0
    assert "1 slower" in slower.stdout
