"""The page: that it is written whatever happens, and what a browser makes of it."""

import os
import re
import shutil

import pytest

from runner.report import files
from runner.report.page import canvas, document, searches
from runner.results import runs
from runner.results.store import Run
from tests.support import unavailable
from tests.support.command import opsweep, quickly, spawned, write
from tests.support.stored_runs import AWKWARD, CEILINGS, PROFILE, case, stored
from tests.support.stored_runs import report as report

pytestmark = pytest.mark.xdist_group("browser")
CHARTS = ["speedup", "memory", "size", "roofline"]
# The texts of each chart that overlap another, or leave its card.
COLLISIONS = """[...document.querySelectorAll("figure")].flatMap((figure) => {
  const card = figure.getBoundingClientRect();
  const texts = [...figure.querySelectorAll("svg text")].map((text) => [text, text.getBoundingClientRect()]);
  const meet = (a, b) => a.left < b.right && b.left < a.right && a.top + 3 < b.bottom && b.top + 3 < a.bottom;
  const outside = (box) => box.left < card.left || box.right > card.right;
  return texts
    .filter(([text, box]) => outside(box) || texts.some(([other, its]) => other !== text && meet(box, its)))
    .map(([text]) => text.textContent);
})"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        unavailable("needs chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens a file offline. The page must ask for nothing else, and raise no error."""
    context = browser.new_context(offline=True, viewport={"width": 1320, "height": 900})
    page, trouble = context.new_page(), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)

    def open_file(path):
        page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_file
    context.close()
    assert trouble == []


def charts(page):
    return page.locator("figure:has(svg)").evaluate_all("all => all.map(one => one.dataset.chart)")


def words(page, chart):
    return page.locator(f"[data-chart={chart}] svg text").all_text_contents()


def test_a_real_run_has_a_whole_page_which_report_draws_again(visit, tmp_path):
    op = "inputs: [{size: [n]}]\nimpls: {eager: torch.neg, twin: torch.negative, mine: torch.abs}"
    write(tmp_path / "my", {"op/flip.yaml": op, "shape/flip/default.yaml": "grid: {n: [1000, 100000]}"})
    outcome = quickly(tmp_path, "op=flip", "out=run", config=tmp_path / "my")
    assert (outcome.code, "warning" in outcome.err) == (1, False)
    path = tmp_path / "run" / "report.html"
    first = path.read_text()
    path.unlink()
    assert opsweep(tmp_path, "report", "run").out == outcome.out
    assert path.read_text() == first

    page = visit(path)
    assert page.inner_text("#command").endswith("op=flip out=run")
    row = runs.read(path.parent).rows[-1]
    assert row["hardware"] in page.inner_text("h1")
    assert row["machine"] in page.inner_text("#machine")
    assert row["reason"] in page.inner_text("#failures")
    assert page.locator(".op th").all_inner_texts() == ["", "eager", "twin", "mine", "roof"]
    assert charts(page) == CHARTS
    assert {"n", "median time"} <= set(words(page, "size"))
    assert page.evaluate(COLLISIONS) == []


def test_gpu_rows_show_both_times_their_roof_and_their_profile(visit, report, tmp_path):
    cases = [
        case({"eager": n / 100, "mine": n / 400}, {"n": n}, "cuda", profile=PROFILE) for n in (4000, 10**7)
    ]
    report(stored(tmp_path / "run", *cases))
    page = visit(tmp_path / "run" / "report.html")
    assert page.locator(".tile").first.inner_text().split()[:4] == ["mine", "over", "eager", "4.00x"]
    cell = page.locator("td.winner").first
    assert cell.inner_text().split() == ["*", "10.0", "µs", "4.00x", "19.0", "µs", "2.58x"]
    assert "3.80x to 4.20x" in cell.get_attribute("title")
    assert {"3050 GB/s", "780 TFLOP/s"} <= set(words(page, "roofline"))
    assert {"128 kB", "320 MB"} <= set(words(page, "memory"))
    assert "75%" in page.inner_text("#profiles")
    assert "traces/one.json" in page.inner_text("#profiles")
    assert page.evaluate("document.documentElement.scrollWidth") == 1320


def test_a_bar_ends_at_its_speedup_and_its_whisker_at_the_interval(visit, report, tmp_path):
    report(stored(tmp_path / "run", case({"eager": 3, "mine": 1}, {"n": 1}, speedup_low=2, speedup_high=6)))
    chart = visit(tmp_path / "run" / "report.html").locator("[data-chart=speedup]")

    def ends(locator):
        return locator.evaluate("one => { const box = one.getBBox(); return [box.x, box.x + box.width] }")

    one, two = (sum(ends(chart.get_by_text(tick, exact=True))) / 2 for tick in ("1x", "2x"))
    paths = chart.locator("path[clip-path]").all()
    spans = [[2 ** ((end - one) / (two - one)) for end in ends(path)] for path in paths]
    assert pytest.approx([1, 3], rel=0.02) in spans
    assert pytest.approx([2, 6], rel=0.02) in spans


def test_each_kind_of_hardware_has_its_own_section_and_roof(visit, report, tmp_path):
    kinds = {"node1": "Old GPU", "node2": "New GPU", "node3": "New GPU"}
    cases = [
        case({"eager": 2, "mine": 1}, {"n": n}, "cuda", machine=machine, hardware=kinds[machine])
        for n, machine in enumerate(kinds, 1)
    ]
    ceilings = {
        "cuda (Old GPU)": CEILINGS["cuda"] | {"copy_gb_per_s": 900},
        "cuda (New GPU)": CEILINGS["cuda"],
    }
    report(stored(tmp_path / "run", *cases, ceilings=ceilings))
    page = visit(tmp_path / "run" / "report.html")
    assert page.locator(".chip").all_inner_texts() == ["Old GPU", "New GPU", "3 machines"]
    assert page.locator(".op td:nth-child(2)").all_inner_texts() == list(kinds)
    assert [word for word in words(page, "roofline") if word.endswith(" GB/s")] == ["900 GB/s", "3050 GB/s"]
    assert "scale on Old GPU, over eager" in words(page, "overview")


def test_a_thousand_rows_stay_readable(visit, report, tmp_path):
    times = [{"eager": 9 + n, "mine": 3 + n / 4, "other": 20 + n / 2, "last": 1 + n * 2} for n in range(250)]
    report(stored(tmp_path / "run", *(case(its, {"n": 64 * n + 64}) for n, its in enumerate(times))))
    page = visit(tmp_path / "run" / "report.html")
    assert page.locator(".op td b").count() == 1000
    assert charts(page) == CHARTS
    assert "of 750" in page.inner_text("[data-chart=speedup]")
    assert page.evaluate(COLLISIONS) == []
    assert page.evaluate("document.documentElement.scrollHeight") < 4000

    page.fill("#filter", "scale n=6400")
    assert page.locator(".op tbody tr:visible td:first-child").all_inner_texts() == ["n=6400"]
    page.set_viewport_size({"width": 400, "height": 800})
    page.fill("#filter", "")
    assert page.locator(".op tbody tr:visible").count() == 250
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_a_history_has_a_column_and_a_point_for_each_run(visit, report, tmp_path):
    for day, time in enumerate((10, ("crash", "SIGSEGV"), 20), 1):
        stored(
            tmp_path / f"day{day}",
            case({"eager": 5, "mine": time}, {"n": 1}),
            started=f"2026-01-0{day}T12:00:00Z",
        )
    report("day3", "day1", "day2", "--where", "impl=mine", "--html", "all.html")
    page = visit(tmp_path / "all.html")
    assert page.locator(".op td").all_inner_texts() == ["", "mine", "10.0 µs", "crash", "20.0 µs", "+100.0%"]
    assert {"#1", "#2", "#3"} <= set(words(page, "history"))
    assert "+100.0%" in words(page, "changes")
    assert "mine in #2" in page.inner_text("#failures")
    assert "impl=mine" in page.inner_text(".notice")


def test_users_words_stay_text(visit, report, tmp_path):
    everything = " ".join(AWKWARD)
    cases = [
        case(
            {"first": 2, text: 1, "last": ("error", text)},
            {everything: n},
            op=everything,
            machine=text,
            notes=text,
        )
        for n, text in enumerate(AWKWARD, 1)
    ]
    assert report(stored(tmp_path / "run", *cases, command=[everything])).err.count("\n") == 1
    page = visit(tmp_path / "run" / "report.html")
    assert (page.locator("img, u, svg a").count(), page.locator("script").count()) == (0, 1)
    assert page.locator("[onclick]").count() == 0
    plain = [text for text in AWKWARD if text.isprintable()]
    assert set(plain) <= set(page.locator("#failures td.code").all_text_contents())
    assert {r"$\frac$", "<u>x</u>", "日本語"} <= set(words(page, "speedup"))


def test_a_chart_that_fails_costs_only_the_charts(report, tmp_path, monkeypatch):
    monkeypatch.setattr(canvas, "as_svg", lambda plot: 1 / 0)
    outcome = report(stored(tmp_path / "run", case({"eager": 2, "mine": 1}, {"n": 1})))
    assert (outcome.code, "ZeroDivisionError" in outcome.err, "2.00x" in outcome.out) == (0, True, True)
    assert re.search("(?s)could not be drawn.*2.00x", (tmp_path / "run" / "report.html").read_text())


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_page_that_fails_costs_no_other_file(tmp_path, monkeypatch, said, error):
    def fail(*args, **context):
        raise error

    monkeypatch.setattr(document, "_render", fail)
    run = stored(tmp_path / "run", case({"eager": 2}, {"n": 1}))
    files.write(Run.open(run), runs.read(run))
    assert error.__name__ in said[0]
    assert sorted(os.listdir(run)) == [".lock", "results.csv", "rows.jsonl", "run.json", "summary.json"]


@pytest.mark.parametrize("cases", [[], [case({"mine": ("skipped", "needs a GPU")}, {"n": 1})]])
def test_a_run_that_timed_nothing_has_a_page(tmp_path, said, cases):
    run = stored(tmp_path / "run", *cases)
    files.write(Run.open(run), runs.read(run))
    assert said == []
    assert "0 rows" in (run / "report.html").read_text()


def test_drawing_needs_no_home_and_ignores_the_users_plot_settings(tmp_path):
    run = stored(tmp_path / "run", case({"eager": 2, "mine": 1}, {"n": 1}))
    write(tmp_path, {"home": "a file, in which nothing can be made", "matplotlibrc": "text.usetex: True"})
    env = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"), str(tmp_path / "home"))
    outcome = spawned(tmp_path, "report", run, env=env | {"MPLCONFIGDIR": "", "MPLBACKEND": "absent"})
    assert outcome.err == f"Page: {run / 'report.html'}\n"
    assert (run / "report.html").read_text().count("<svg") == len(CHARTS)


def test_a_run_that_cannot_be_written_to_is_still_printed(report, tmp_path):
    run = stored(tmp_path / "run", case({"eager": 2, "mine": 1}, {"n": 1}))
    (run / "report.html").mkdir()
    outcome = report(run)
    assert (outcome.code, "2.00x" in outcome.out, "--html" in outcome.err) == (0, True, True)


def test_a_searchs_caption_counts_its_failed_tries_by_status():
    case = {"op": "a", "variant": "default", "shape": {}, "dtype": "float", "device": "cpu", "impl": "mine"}
    statuses = ["wrong", "skipped", "error", "wrong"]
    tries = [case | {"status": "ok", "time_us": 2.0}, *(case | {"status": one} for one in statuses)]
    tries = [{"settings": {}} | one for one in tries]
    assert searches.progress([tries]).caption.endswith("Failed tries: 2 wrong, 1 error.")
    assert "Failed" not in searches.progress([tries[:1]]).caption
