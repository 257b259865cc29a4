"""The processor: which it is, how much of it this process may use, and its caches."""

import functools
import math
import os
import platform
import re
from pathlib import Path

ROOT = Path("/")
USUAL_CACHE_BYTES = 32 << 20
# The fields of /proc/cpuinfo that tell generations apart, on x86 and on Arm.
_GENERATION = {"cpu family": "family", "model": "model", "CPU implementer": "implementer", "CPU part": "part"}
_GENERATION_IN_A_NAME = re.compile(r" \((family|implementer) [^)]*\)")


@functools.cache
def name() -> str:
    """A virtual machine's model name may be the same for every generation, and an Arm CPU has none."""
    info = _read(ROOT / "proc/cpuinfo")

    def values(field: str) -> str:
        return "/".join(sorted(set(re.findall(rf"^{field}\s*: (.+)", info, re.MULTILINE))))

    generation = " ".join(
        f"{word} {found}" for field, word in _GENERATION.items() if (found := values(field))
    )
    model = values("model name") or platform.processor() or platform.machine()
    return f"{model}{f' ({generation})' * bool(generation)}, {os.cpu_count()} cores"


def is_same(old: str, new: str) -> bool:
    """A name that gives no generation, as in a run of format 1, stands for any."""
    bare = (_GENERATION_IN_A_NAME.sub("", one) for one in (old, new))
    return old == new or (next(bare), next(bare)) in ((old, old), (new, new))


def available_cores() -> int:
    """Those that the process may run on, or as many as its control groups' quota pays for."""
    return max(1, math.floor(min(len(_allowed()), _quota())))


def last_level_cache_bytes() -> int:
    """The sum over the cores that the process may run on, with a cache that they share counted once."""
    caches: dict[tuple[int, str], int] = {}
    for core in _allowed():
        for cache in (ROOT / f"sys/devices/system/cpu/cpu{core}/cache").glob("index*"):
            if (size := _read(cache / "size")).endswith("K") and _read(cache / "type") != "Instruction":
                caches[int(_read(cache / "level")), _read(cache / "shared_cpu_list")] = int(size[:-1]) << 10
    last = max((level for level, _ in caches), default=0)
    return sum(size for (level, _), size in caches.items() if level == last) or USUAL_CACHE_BYTES


def _allowed() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _quota() -> float:
    """The least of those of the process's groups and their parents, in either version of cgroups."""
    least = math.inf
    for _, controllers, path in (
        line.split(":", 2) for line in _read(ROOT / "proc/self/cgroup").splitlines()
    ):
        if controllers and "cpu" not in controllers.split(","):
            continue
        for group in (Path(path), *Path(path).parents):
            folder = ROOT / "sys/fs/cgroup" / controllers / group.relative_to("/")
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            quota, _, period = " ".join(_read(folder / file) for file in files).partition(" ")
            if quota.isdecimal():
                least = min(least, int(quota) / int(period))
    return least


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
