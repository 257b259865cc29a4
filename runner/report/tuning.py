"""The table of a run's searches: each one's best config, its ties and its gains."""

from collections import Counter
from collections.abc import Iterator, Sequence

from runner.core.rows import compact, grouped
from runner.report.grid import Cell, Grid
from runner.report.text import counted, describe_cases, duration, times_as_fast
from runner.results.tuned import Record, search_of


def tables(entries: Sequence[Record]) -> Iterator[Grid]:
    for (_, _, impl), its in grouped(entries, lambda one: (one["op"], one["device"], one["impl"])).items():
        title, names = describe_cases(its)
        lines = []
        for name, entry in zip(names, its, strict=True):
            gains = (
                entry[key] and times_as_fast(entry[key])
                for key in ("gain_over_baseline", "gain_over_default")
            )
            figures = duration(entry["time_us"]), *(gain or "" for gain in gains), str(entry["tries"])
            lines.append([Cell(name), Cell(f"* {spelt(entry['params'])}", "winner"), *map(Cell, figures)])
            lines += [[Cell(), Cell(f"= {spelt(tie)}", "tie"), *[Cell()] * 4] for tie in entry["ties"]]
        baseline = next((one["baseline"].partition(" ")[0] for one in its if one["baseline"]), impl)
        heads = ["case", "best config", "time", f"over {'baseline' if baseline == impl else baseline}"]
        start = 0 if any(names) else 1
        heads, lines = [*heads, "over default", "tries"][start:], [line[start:] for line in lines]
        yield Grid(f"Tuned {impl}: {title}", heads, lines, naming=2 - start)


def failures(searches: dict[str, list[Record]]) -> Iterator[str]:
    """A line for each way in which tries failed, with the first of them."""
    failed = [one for tries in searches.values() for one in tries if one["status"] != "ok"]
    counts = Counter((one["impl"], one["status"]) for one in failed)
    for (impl, status), (first, *_) in grouped(failed, lambda one: (one["impl"], one["status"])).items():
        count = counted(counts[impl, status], "try").replace("trys", "tries")
        yield f"{status}: {count} of {impl}, such as {spelt(first['params'])}: {first['reason']}"


def unfinished(entries: Sequence[Record], searches: dict[str, list[Record]]) -> Iterator[str]:
    """A line for each search that has a leader and no winner."""
    ended = set(map(search_of, entries))
    for search, tries in searches.items():
        if search not in ended and (timed := [one for one in tries if one["status"] == "ok"]):
            best = min(timed, key=lambda one: one["time_us"])
            yield (
                f"unfinished: {best['impl']} on {describe_cases([best])[0]} is at try {len(tries)}; "
                f"{spelt(best['params'])} leads with {duration(best['time_us'])}, which is not confirmed"
            )


def spelt(config: Record) -> str:
    return " ".join(f"{name}={compact(value)}" for name, value in config.items())
