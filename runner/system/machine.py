"""What a run records about where it ran."""

import platform
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from runner.system import cpu

_LIBRARIES = ("torch", "numba", "numba_cuda", "llvmlite", "numpy", "triton")


def describe(devices: dict[str, str]) -> dict[str, Any]:
    return {"name": platform.node(), "system": platform.platform(), "devices": devices}


def versions(packages: Iterable[str] = ()) -> dict[str, str]:
    """Of Python, the libraries that make kernels, and each distribution named after one of `packages`."""
    prefixes = tuple(f"{package.lower()}_" for package in packages)
    found = {"python": platform.python_version()}
    # The names of the metadata folders say enough, and reading every package's metadata is slow.
    for folder in sys.path:
        for path in Path(folder).glob("*.dist-info"):
            name, _, version = path.stem.lower().partition("-")
            if name in _LIBRARIES or f"{name}_".startswith(prefixes):
                found.setdefault(name, version)
    return dict(sorted(found.items()))


def differences(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """Of two runs' versions, or of their devices."""
    names = sorted(name for name in old | new if not cpu.is_same(old.get(name, ""), new.get(name, "")))
    return [f"{name} was {old.get(name, 'absent')} and is {new.get(name, 'absent')}" for name in names]


def git_commit() -> str | None:
    """The commit of the current folder, with `-dirty` after it if tracked files have changed."""
    # Unlike `git describe`, this leaves the index as it is.
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(command, capture_output=True, timeout=5, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    commit = lines[0].removeprefix(b"# branch.oid ").decode()
    return commit + "-dirty" * any(not line.startswith(b"#") for line in lines) if commit.isalnum() else None
