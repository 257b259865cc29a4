"""A copy of a git revision, and where a worker finds its code. The checkout is only read."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from runner.config.catalog import BUILT_IN
from runner.core.errors import UsageError
from runner.execution.project import Project

# Inputs that git does not track are the same for both sides.
_DATA = ("*.npy", "*.pt", "*.pth", "*.safetensors")
# The groups of opsweep's own conf/ that describe work. The others describe how today's runner measures it.
_WORK_GROUPS = ("op", "shape", "sweep")


@dataclass(frozen=True)
class Revision:
    checkout: Path
    commit: str
    tree: Path  # the copy

    @classmethod
    def copied(cls, name: str, into: Path) -> "Revision":
        """Of the repository that the working folder is in."""
        checkout = Path(_git(Path.cwd(), "rev-parse", "--show-toplevel")).resolve()
        try:
            commit = _git(checkout, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        except UsageError:
            raise UsageError(
                f"git knows no revision '{name}' here. A shallow clone must fetch it, "
                "and a stored run goes after --baseline"
            ) from None
        _copy(checkout, commit, tree := into.resolve() / "tree")
        for data in filter(None, _git(checkout, "ls-files", "-z", "--others", *_DATA).split("\0")):
            if "-packages/" not in data and not (link := tree / data).exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(checkout / data)
        return cls(checkout, commit, tree)

    def its(self, path: Path) -> Path:
        """The revision's own folder, if it has that one."""
        if path.is_relative_to(self.checkout):
            own = self.tree / path.relative_to(self.checkout)
            return own if any(one.is_file() and not one.is_symlink() for one in own.rglob("*")) else path
        return path

    def config_dirs(self, folders: tuple[Path, ...]) -> list[Path]:
        found = list(map(self.its, folders))
        if (built_in := self.its(BUILT_IN)) != BUILT_IN:
            found.append(conf := self.tree.with_name("conf"))
            conf.mkdir(exist_ok=True)
            for group in _WORK_GROUPS:
                (conf / group).symlink_to(built_in / group)
        return found

    def project(self, today: Project, config_dirs: list[Path]) -> Project:
        own_ops = today.own_ops and str(self.its(Path(today.own_ops)))
        # A config folder that the revision lacks serves both sides.
        shared = tuple(str(folder) for folder in config_dirs if folder.is_relative_to(self.checkout))
        trees = str(self.checkout), str(self.tree), shared
        return Project(tuple(map(str, config_dirs)), own_ops, str(self.its(Path.cwd().resolve())), trees)


def _copy(repository: Path, commit: str, tree: Path) -> None:
    """Through an index of its own. Unlike `git archive`, that leaves no file out."""
    tree.mkdir(parents=True, exist_ok=True)
    index = {"GIT_INDEX_FILE": str(tree / ".opsweep-index")}
    _git(
        repository,
        "-c",
        "core.sparseCheckout=false",
        "-c",
        "core.splitIndex=false",
        "read-tree",
        commit,
        **index,
    )
    _git(repository, "checkout-index", "--all", f"--prefix={tree}/", **index)
    for entry in _git(repository, "ls-tree", "-rz", commit).split("\0"):
        about, _, path = entry.partition("\t")
        if " commit " in about and (repository / path / ".git").exists():  # a submodule
            _copy(repository / path, about.split()[2], tree / path)


def _git(folder: Path, *words: str, **variables: str) -> str:
    try:
        done = subprocess.run(
            ["git", *words], cwd=folder, env=os.environ | variables, capture_output=True, check=False
        )
    except OSError as error:
        raise UsageError(f"gate needs git: {error.strerror}") from None
    if done.returncode:
        raise UsageError(f"git: {' '.join(os.fsdecode(done.stderr).split()).removeprefix('fatal: ')}")
    return os.fsdecode(done.stdout).removesuffix("\n")
