"""Searches in this process. A config's time is a wait, so no test depends on how fast the machine is."""

import functools
import json
import time
from collections import Counter

import pytest
import torch

import runner
from runner.report.page import searches
from runner.tuning.contest import Contest
from tests.support.command import opsweep, quickly, write

FEW_ROUNDS = {"name": "quick", "rounds": 8}
tune = functools.partial(
    runner.tune, args=torch.randn(64), reference=torch.sin, isolate=False, timing=FEW_ROUNDS
)
PROJECT = {
    "op/waits.yaml": """
        inputs: [{size: [n]}]
        shapes: {n: 8}
        impls:
          torch: torch.sin
          other: waits.plain
          mine:
            call: waits.sine
            params: {a: [3, 2, 1, 0], b: [0, 1, 2]}
            where: ["a + b < n"]
          unused: {call: waits.sine, params: {a: [0, 1]}, default: false}
    """,
    "waits.py": """
        import time
        def sine(x, a, b=0):
            time.sleep(0.004 * (a + b))
            return x.sin()
        def plain(x):
            return x.sin()
    """,
}


def waits(x, ms):
    time.sleep(ms / 1000)
    return x.sin()


@pytest.fixture
def run(tmp_path):
    return functools.partial(quickly, write(tmp_path, PROJECT), "timing.rounds=8", config=tmp_path)


def tuned(folder, *words):
    return opsweep(
        write(folder, PROJECT), "tune", "-cd", folder, "op=waits", "device=cpu", "timing=quick", *words
    )


def lines_of(outcome, name):
    return list(map(json.loads, (outcome.run / name).read_text().splitlines()))


def test_the_winner_has_the_time_of_the_paired_rounds_and_its_gains():
    def kernel(x, ms=12):
        return waits(x, ms)

    result = tune(kernel, params={"ms": [30, 2, 12, 20]})
    [entry], rows = result.entries, result.rows.set_index("label")
    assert result.best == {"ms": 2}
    assert entry["time_us"] == rows["time_us"]["kernel ms=2"]
    assert list(rows.index[:3]) == ["reference", "kernel ms=12", "kernel ms=2"]
    assert (entry["default"], entry["gain_over_default"] > 2, entry["gain_over_baseline"] < 1) == (
        {"ms": 12},
        True,
        True,
    )
    assert list(result.tries["ms"]) == [12, 30, 2, 20]
    assert "* ms=2" in repr(result)
    assert "* ms=2" in result._repr_html_()


def test_a_default_outside_the_space_is_timed_and_does_not_win():
    result = tune(lambda x, ms=0: waits(x, ms), params={"ms": [3, 30]})
    assert (result.best, result.entries[0]["gain_over_default"] < 1) == ({"ms": 3}, True)


def test_a_default_in_the_space_wins_the_final_rounds_though_its_try_was_slow(monkeypatch):
    tell = Contest.tell

    def unlucky(self, config, figures, seconds):
        return tell(self, config, figures | {"time_us": 1e6} if config == {"ms": 0} else figures, seconds)

    monkeypatch.setattr(Contest, "tell", unlucky)
    assert tune(lambda x, ms=0: waits(x, ms), params={"ms": [0, 3]}).best == {"ms": 0}


def test_with_no_reference_the_default_judges_and_not_the_first_config():
    result = tune(lambda x, n=2: x * 2 if n == 2 else x * 3, params={"n": [1, 2, 3]}, reference=None)
    assert result.best == {"n": 2}
    assert "the reference is tuned n=2" in result.tries["reason"][1]


def test_a_default_in_kwargs_and_inplace_in_the_impl_suit_the_reference_too():
    def kernel(x, by, ms):
        return waits(x, ms) * 0 + x.mul_(by)

    impl, keys = {"call": kernel, "inplace": [0]}, {"kwargs": {"by": 2, "ms": 9}, "params": {"ms": [0, 9]}}
    result = tune(impl, reference=lambda x, by: x.mul_(by), **keys).assert_ok()
    assert (result.best, result.entries[0]["default"]) == ({"ms": 0}, {"ms": 9})


def test_a_value_that_json_lacks_is_named_when_it_is_stored(tmp_path, said):
    tune(lambda x, via: x.to(via).sin().float(), params={"via": [torch.float64]}, out=tmp_path / "run")
    assert "tuned.json holds `via` as a text" in said[0]


def test_a_report_and_its_page_show_the_winners_of_the_rows_that_are_chosen(tmp_path):
    folder = tuned(tmp_path, "impl=mine", "budget=3", "shape.n=8,9", "op.impls.mine.params.a='range(2)'").run
    out = opsweep(tmp_path, "report", folder, "--where", "shape.n=9", "--html", "page.html").out
    assert ("Tuned mine" in out, "n=8" in out) == (True, False)
    assert "tuned mine over torch" in (tmp_path / "page.html").read_text()
    (folder / "winners.jsonl").unlink()
    assert "is at try 3; a=0 b=" in opsweep(tmp_path, "report", folder).out


def test_a_slow_config_is_called_twice():
    calls = Counter()
    tune(lambda x, ms: calls.update([ms]) or waits(x, ms), params={"ms": [0, 60, 70]})
    assert (calls[60], calls[70]) == (2, 2)


def test_no_wrong_config_wins_whichever_check_finds_it():
    seen = {}

    def kernel(x, kind):
        if kind == "right":
            return waits(x, 8)
        if kind == "remembers":
            if (key := float(x.sum())) not in seen:
                seen[key] = waits(x, 12)
            return seen[key].clone()
        if kind == "overruns":
            (out := torch.empty(64)).as_strided([65], [1])[-1] = 0
            return torch.sin(x, out=out)
        if kind == "spoils":
            return x.sin_()
        return {"wrong": x.cos(), "small_values": x.clamp(-7, 7).sin()}[kind]

    kinds = ["wrong", "raises", "small_values", "spoils", "overruns", "remembers", "right"]
    result = tune(kernel, params={"kind": kinds})
    assert result.best == {"kind": "right"}
    assert list(result.tries["status"]) == ["wrong", "error", "wrong", "wrong", "wrong", "wrong", "ok"]
    assert "probe" in result.tries["reason"][2]
    assert "remembers" in result.tries["reason"][5]
    assert result.assert_ok()


def test_with_no_right_config_there_is_no_best():
    result = tune(lambda x, a: x + a, params={"a": [1, 2]})
    assert list(result.rows["status"]) == ["ok", "wrong"]
    with pytest.raises(runner.UsageError, match=r"(?s)no config was right.*no try of 2"):
        _ = result.best


def test_a_reference_that_fails_ends_the_search_with_its_cause():
    result = tune(waits, params={"ms": [0, 1]}, reference=lambda x: 1 / 0)
    assert result.tries.empty
    with pytest.raises(runner.UsageError, match="ZeroDivisionError"):
        _ = result.best


def test_a_setup_gradients_and_values_that_are_objects_are_tuned():
    def setup(case, x, function):
        return lambda x: function(x) if function is torch.sin else waits(x, 20)

    x = torch.randn(8, requires_grad=True)
    result = tune({"setup": setup}, args=x, backward=True, params={"function": [torch.cos, torch.sin]})
    assert result.best == {"function": torch.sin}
    assert x.grad is None


def test_the_command_writes_the_winners_and_times_them_beside_the_ops_other_impls(tmp_path):
    outcome = tuned(tmp_path, "impl=mine", "shape.n=2,8")
    outcome.assert_all_ok()
    stored = json.loads((outcome.run / "tuned.json").read_text())
    assert stored["format_version"] == 1
    assert [(one["impl"], one["shape"], one["params"], one["tries"]) for one in stored["entries"]] == [
        ("mine", {"n": 2}, {"a": 0, "b": 0}, 3),
        ("mine", {"n": 8}, {"a": 0, "b": 0}, 12),
    ]
    assert set(outcome.rows["impl"]) == {"torch", "other", "mine"}
    assert [word for word in ("* a=0 b=0", "over torch", "over default") if word not in outcome.out] == []
    assert "* a=0 b=0" in opsweep(tmp_path, "report", outcome.run).out
    page = (outcome.run / "report.html").read_text()
    assert [word for word in ("Best time against tries", "Which parameters matter") if word not in page] == []


def test_a_later_shape_begins_from_the_winners_and_takes_fewer_tries(tmp_path):
    huge = [f"op.impls.mine.params.{name}=[{','.join(str(n / 4) for n in range(12))}]" for name in "ab"]
    tries = lines_of(outcome := tuned(tmp_path, *huge, "shape.n=8,9", "budget=30"), "tries.jsonl")
    first, second = lines_of(outcome, "winners.jsonl")
    assert first["tries"] == 30 > second["tries"]
    assert first["params"] in [one["params"] for one in tries if one["shape"] == {"n": 9}][:2]


def test_a_budget_in_time_ends_the_search(tmp_path):
    [entry] = lines_of(tuned(tmp_path, "budget=0.001s"), "winners.jsonl")
    assert entry["tries"] == 1


def test_where_leaves_out_rows_of_an_ordinary_run_for_each_shape(run):
    outcome = run("op=waits", "impl=mine", "shape.n=0,1,2")
    labels = outcome.rows.groupby("shape")["label"].agg(list).to_dict()
    assert labels == {
        '{"n": 0}': ["mine"],
        '{"n": 1}': ["mine a=0 b=0"],
        '{"n": 2}': ["mine a=1 b=0", "mine a=0 b=0", "mine a=0 b=1"],
    }
    assert outcome.row("mine", status="skipped")["reason"] == "no config of its `params` meets `where`"


def test_a_grid_prints_sorted_with_its_best_marked_and_fits_the_terminal():
    params = {"ms": [9, 0, 18], "a_long_name": range(5), "another_long_name": ["and a long value"]}
    mine = {"call": lambda x, ms, **_: waits(x, ms), "params": params}
    text = repr(runner.bench({"torch": torch.sin, "mine": mine}, args=torch.ones(4), timing={"iters": 3}))
    lines = [line for line in text.splitlines() if line.startswith("mine ms=")]
    assert [line.split()[1] for line in lines] == ["ms=0"] * 5 + ["ms=9"] * 5 + ["ms=18"] * 2
    assert text.count("(best)") == 1
    assert "and 3 more configs of mine" in text
    assert max(map(len, text.partition("\n\n")[0].splitlines())) <= 100


def test_a_huge_space_that_is_not_asked_for_does_no_harm(run):
    huge = [f"+op.impls.unused.params.{name}=[{','.join(map(str, range(99)))}]" for name in "bcde"]
    run("op=waits", "impl=torch", *huge).assert_all_ok()
    run("op=waits", "impl=unused", *huge).assert_refused("unused", "100,000", "tune")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["impl=torch"], ["nothing to tune", "mine, unused"]),
        (["budget=soon"], ["budget must be", "soon"]),
        (["budget=10,20"], ["budget must be"]),
        (["op.impls.mine.params.a='1,2'"], ["params.a", "[1,2]"]),
        (["repeats=2"], ["no repeats"]),
        (["op.impls.mine.where=['aa < 2']"], ["waits.yaml", "'aa'", "did you mean 'a'"]),
        (["+op.impls.unused.grid=[1]"], ["`grid` goes with `source`"]),
    ],
)
def test_a_mistake_is_named(tmp_path, words, said):
    tuned(tmp_path, *words).assert_refused(*said)


def test_a_command_that_tuned_nothing_fails(tmp_path):
    outcome = tuned(tmp_path, "impl=mine", "shape.n=0")
    assert (outcome.code, "nothing was tuned" in outcome.err) == (2, True)


def test_a_budget_needs_the_command(run):
    run("op=waits", "budget=5").assert_refused("runner tune")


def test_the_page_tells_a_param_that_matters_from_one_that_only_goes_along_with_it():
    configs = [{"real": n % 4, "idle": n % 4 if n % 5 else n % 3} for n in range(40)]
    found = searches.importances([{"params": one, "time_us": 2.0 ** one["real"]} for one in configs])
    assert found["real"] > 0.1
    assert found["idle"] == pytest.approx(0, abs=1e-6)


def test_a_param_keeps_its_column_beside_one_of_the_same_name():
    tries = tune(lambda x, status=0: x.sin(), params={"status": [0, 1]}).tries
    assert (list(tries["params.status"]), list(tries["status"])) == ([0, 1], ["ok", "ok"])


def test_a_source_that_is_edited_during_a_search_stops_it(tmp_path, monkeypatch):
    (source := tmp_path / "same.c").write_text("void same(float* x, float* y) { *y = *x; }")
    tell = Contest.tell

    def editing(*args):
        source.write_text(source.read_text() + "\n")
        return tell(*args)

    monkeypatch.setattr(Contest, "tell", editing)
    impl = {"source": str(source), "outputs": [{"size": [1]}]}
    with pytest.raises(runner.UsageError, match=r"same\.c changed during the run"):
        tune(impl, args=torch.randn(1), reference=torch.clone, params={"A": [1, 2, 3]})
