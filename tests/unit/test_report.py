"""What `report` prints."""

import csv
import io
import json
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

import runner
from runner.report import files
from runner.results import runs
from runner.results.store import Run
from tests.support.command import environment
from tests.support.stored_runs import AWKWARD, PROFILE, case, stored
from tests.support.stored_runs import report as report


@pytest.fixture
def run(tmp_path):
    return stored(
        tmp_path / "run",
        case({"eager": 10, "mine": 5}, {"n": 100, "pad": [1, 2]}),
        case({"eager": 80, "mine": 20}, {"n": 1000, "pad": [1, 2]}),
        case({"eager": 900, "mine": ("wrong", "3 elements differ")}, {"n": 10000, "pad": [0, 0]}),
    )


def read_csv(outcome):
    assert outcome.code == 0, outcome.err
    return list(csv.reader(io.StringIO(outcome.out, newline="")))


def test_csv_and_json_hold_every_column_and_each_shape_field(report, run):
    rows = json.loads(report(run, "--format", "json").out)
    assert [(row["impl"], row["shape.n"], row["time_us"]) for row in rows[-2:]] == [
        ("eager", 10000, 900),
        ("mine", 10000, None),
    ]
    heads, *lines = read_csv(report(run, "--format", "csv"))
    assert heads == list(rows[0])
    assert set(runner.load(run)) <= set(heads)
    assert [line[heads.index("shape.pad")] for line in lines] == ["[1,2]"] * 4 + ["[0,0]"] * 2


@pytest.mark.parametrize(
    ("conditions", "times"),
    [
        (["impl=mine"], [5, 20, None]),
        (["n=100,1e4", "impl!=mine"], [10, 900]),
        (["shape.n>=1000", "time_us<100"], [80, 20]),
        (["pad=[0, 0]"], [900, None]),
        (["pad=[0,0],[1,2]", "speedup>2"], [20]),
        (["reason~ELEMENTS"], [None]),
        (["params.cache=hot", "status==wrong"], [None]),
    ],
)
def test_rows_are_filtered_on_columns_and_fields(report, run, conditions, times):
    printed = report(run, "--format", "json", *(f"--where={one}" for one in conditions)).out
    assert [row["time_us"] for row in json.loads(printed)] == times


def test_a_filter_keeps_speedups_and_leaves_the_runs_page_alone(report, run):
    printed = report(run, "--where", "impl=mine").out
    assert "4.00x" in printed
    assert "80.0 µs" not in printed
    assert not (run / "report.html").exists()


@pytest.mark.parametrize(
    ("args", "table"),
    [
        (
            ["--pivot", "impl", "--where", "n<5000"],
            [["shape.n", "eager", "mine"], ["100", "10.0", "5.0"], ["1000", "80.0", "20.0"]],
        ),
        (
            ["--pivot", "n", "--index", "impl", "--value", "speedup"],
            [["impl", "n=100", "n=1000", "n=10000"], ["eager", *["1.0"] * 3], ["mine", "2.0", "4.0", ""]],
        ),
        (["--columns", "n,status", "--where", "impl=mine", "--where", "n>100"],
         [["shape.n", "status"], ["1000", "ok"], ["10000", "wrong"]]),
    ],
)  # fmt: skip
def test_rows_are_pivoted_on_columns_and_fields(report, run, args, table):
    assert read_csv(report(run, "--format", "csv", *args)) == table


def test_a_pivot_says_when_a_cell_stands_for_several_rows(report, run):
    outcome = report(run, "--pivot", "impl", "--index", "op", "--format", "json")
    assert json.loads(outcome.out) == [{"op": "scale", "eager": 80, "mine": 12.5}]
    assert "median" in outcome.err


def test_a_pivot_on_the_device_is_not_split_by_its_cache_mode(report, tmp_path):
    both = stored(tmp_path / "both", case({"eager": 10}, {"n": 1}), case({"eager": 4}, {"n": 1}, "cuda"))
    assert read_csv(report(both, "--pivot", "device", "--format", "csv")) == [
        ["cpu", "cuda"],
        ["10.0", "4.0"],
    ]


def test_a_wide_pivot_continues_below(report, tmp_path):
    wide = stored(tmp_path / "wide", *(case({"eager": n, "mine": 1}, {"n": n}) for n in range(100, 140)))
    printed = report(wide, "--pivot", "n").out
    assert max(map(len, printed.splitlines())) <= 100
    assert [n for n in range(100, 140) if f"n={n}" not in printed or f"{n} µs" not in printed] == []


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--where", "imple=mine"], ["--where", "did you mean 'impl'"]),
        (["--where", "impl=mien"], ["no row", "did you mean 'mine'"]),
        (["--where", "impl"], ["expected a column"]),
        (["--where", "n>big"], ["needs a number"]),
        (["--pivot", "zzz"], ["--pivot", "shape.n"]),
        (["--pivot", "impl", "--value", "time"], ["--value", "time_us"]),
        (["--pivot", "n", "--index", "shape.n"], ["both"]),
        (["--pivot", "n", "--columns", "op"], ["--columns"]),
        (["--pivot", ","], ["expected names"]),
        (["--index", "n"], ["needs --pivot"]),
        (["--format", "xml"], ["markdown"]),
        (["--html", "run/rows.jsonl"], [".html"]),
        (["--html", "absent/page.html"], ["cannot write"]),
        (["absent"], ["no run", "absent"]),
    ],
)
def test_a_mistake_is_named(report, run, args, words):
    report(run, *args).assert_refused(*words)


def test_a_field_of_two_kinds_needs_its_full_name(report, tmp_path):
    clash = stored(tmp_path / "clash", case({"eager": 1}, {"threads": 8}))
    report(clash, "--where", "threads=8").assert_refused("shape.threads or params.threads")


def test_a_value_that_no_row_has_is_named(report, run):
    for test in ("impl=mine,nonesuch", "impl!=nonesuch"):
        assert "no row's impl is 'nonesuch'" in report(run, "--where", test).err
    assert "warning" not in report(run, "--where", "impl=mine").err


def test_a_file_that_is_not_one_run_is_refused(report, run, tmp_path):
    head, *lines = report(run, "--format", "csv").out.splitlines()
    (tmp_path / "both.csv").write_text("\n".join([head, *lines, *lines]))
    assert "holds the rows of several runs" in report(tmp_path / "both.csv").err
    assert "name the run's folder" in report(f"{run}/report.html").err


def test_a_run_without_rows_says_so(report, tmp_path):
    report(stored(tmp_path / "empty")).assert_refused("no rows", "resume")


def test_a_csv_file_may_be_cut_down_but_not_damaged(report, tmp_path):
    head = "op,variant,shape,dtype,device,impl,params,status,time_us\n"
    (tmp_path / "few.csv").write_text(head + "scale,default,{},half,cpu,mine,{},ok,7\n")
    outcome = report("few.csv", "--html", "few.html")
    assert (outcome.code, outcome.err) == (0, "Page: few.html\n")
    assert "7.00 µs" in outcome.out
    (tmp_path / "bad.csv").write_text(head + "scale,default,n=1,half,cpu,mine,{},ok,7\n")
    report("bad.csv").assert_refused("row 1", "shape")


def test_several_runs_are_a_history_in_the_order_of_time(report, tmp_path):
    late = stored(
        tmp_path / "late", case({"mine": 15, "new": 1}, {"n": 1}), started="2026-01-02T10:00:00+0000"
    )
    stored(tmp_path / "early", case({"mine": 10}, {"n": 1}), started="2026-01-02T11:00:00+0200")
    (tmp_path / "latest").symlink_to(late)
    lines = [line.split() for line in report("late", "early", "latest").out.splitlines()]
    assert [line[:2] for line in lines if line and line[0].startswith("#")] == [
        ["#1", "early"],
        ["#2", "late"],
    ]
    assert ["mine", "10.0", "µs", "15.0", "µs", "+50.0%"] in lines
    assert ["new", "1.00", "µs"] in lines
    assert "+50.0%" in (late / "history.html").read_text()
    assert read_csv(report("late", "early", "--pivot", "run", "--format", "csv")) == [
        ["impl", "early", "late"],
        ["mine", "10.0", "15.0"],
        ["new", "", "1.0"],
    ]


def test_repeats_on_several_machines_name_them_all(tmp_path):
    repeats = (case({"mine": 1}, {"n": 1}, repeat=n, machine=f"node{n}") for n in (0, 1))
    assert runner.load(stored(tmp_path / "run", *repeats))["machine"].tolist() == ["node0 + node1"]


def test_a_profile_follows_the_table_with_a_line_for_each_entry(report, tmp_path):
    profiled = stored(tmp_path / "run", case({"mine": 9}, {"n": 1}, "cuda", profile=PROFILE))
    *_, title, long, short, trace = report(profiled).out.splitlines()
    assert title == "Profile of mine: 8.00 µs in kernels"
    assert long.split()[:5] == ["75%", "6.00", "µs", "2x", "void"]
    assert len(long) <= 100
    assert short.split() == ["25%", "2.00", "µs", "1x", "[bold]fill"]
    assert trace.endswith("traces/one.json")


@pytest.fixture
def awkward(tmp_path):
    return stored(
        tmp_path / "awkward",
        *(
            case({"first": 2, text: 1, "last": ("error", text)}, {"n": 1}, op="*<u>*", variant=text)
            for text in AWKWARD
        ),
    )


@pytest.mark.parametrize("args", [[], ["--columns", "op,impl,reason"], ["--pivot", "impl"]])
def test_users_words_stay_text_in_markdown(report, awkward, args):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    tokens = parser.parse(report(awkward, "--format", "markdown", *args).out)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert {token.tag for token in tokens} <= {
        "",
        "h3",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
        "p",
        "ul",
        "li",
    }
    texts = {child.content for child in inline}
    assert [text for text in AWKWARD if text.isprintable() and text.strip() not in texts] == []


def test_users_words_stay_text_on_the_terminal(report, awkward):
    printed = report(awkward).out
    assert [text for text in AWKWARD if text.isprintable() and text not in printed] == []
    assert "\x1b" not in printed


def test_no_csv_holds_a_formula_and_the_text_comes_back(report, awkward):
    files.write(Run.open(awkward), runs.read(awkward))
    with (awkward / "results.csv").open(newline="") as file:
        tables = [list(csv.reader(file))]
    tables += [read_csv(report(awkward, "--format", "csv", *args)) for args in ([], ["--pivot", "impl"])]
    cells = {cell for table in tables for line in table for cell in line}
    assert "'=1+1" in cells
    assert [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))] == []
    words = ["op", "impl", "reason"]
    assert runner.load(awkward / "results.csv")[words].equals(
        runner.load(awkward)[words].replace("\x1b", " ", regex=True)
    )


@pytest.mark.parametrize("args", [["list"], ["--help"], ["op=absent"], ["report", "absent"]])
def test_what_draws_is_not_imported_until_there_is_a_page_to_draw(args, tmp_path):
    script = "import sys; from runner import cli; cli.main(); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script, *args], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert {"runner.cli", "matplotlib", "jinja2"} & set(done.stdout.split()) == {"runner.cli"}
