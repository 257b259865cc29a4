"""Which launcher each job of a command goes to, and whether that launcher can be used."""

import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from runner.config.command import Command, SweepPart
from runner.config.compose import Composer
from runner.core.errors import UsageError, suggest

_SLURM_PROGRAMS = ("sbatch", "srun", "squeue", "scancel")


@dataclass(frozen=True)
class Launcher:
    """Jobs that share Hydra's own keys, as `run.json` keeps them."""

    overrides: list[str]
    kind: str  # basic, slurm or other
    batch_size: int | None  # how many jobs may be launched at once
    jobs: list[int] = field(default_factory=list)  # places in the run's `jobs`


def of_command(command: Command, composer: Composer) -> list[Launcher]:
    """Nothing, if every job runs in the command's own process."""
    found: dict[tuple[str, ...], Launcher] = {}
    first = 0
    for part in command.parts:
        if (overrides := _hydra_overrides(part)) not in found:
            found[overrides] = _launcher(list(overrides), composer)
        count = sum(1 for _ in part.jobs())
        found[overrides].jobs.extend(range(first, first + count))
        first += count
    return list(found.values()) if any(one.kind != "basic" for one in found.values()) else []


def check(launcher: Launcher, folder: Path, composer: Composer) -> None:
    """Runs before each launch, since `resume` may be typed on another machine than the command was."""
    _launcher(launcher.overrides, composer)
    if found := re.search(r"[%\\]|\$\{", str(folder)):  # Slurm, submitit or Hydra would expand it
        raise UsageError(
            f"a launcher cannot use a path with '{found[0]}' in it: {folder}; choose another `out`"
        )


def _hydra_overrides(part: SweepPart) -> tuple[str, ...]:
    axes = {key: values for key, values in part.axes.items() if key.lstrip("+~").startswith("hydra")}
    for key, values in axes.items():
        if values[1:]:
            raise UsageError(
                f"{key} cannot be swept; write a list as [a,b], and a value with commas as \"{key}='a,b'\""
            )
    return next(SweepPart(axes, {}).jobs())


def _launcher(overrides: list[str], composer: Composer) -> Launcher:
    if not overrides:
        return Launcher([], "basic", None)
    settings = _compose(overrides, composer)
    target = settings.launcher._target_.rpartition(".")[2]
    kind = {"BasicLauncher": "basic", "SlurmLauncher": "slurm"}.get(target, "other")
    if kind == "basic" and (
        settings.callbacks or settings.job.env_set
    ):  # only Hydra's own runner obeys these
        kind = "other"
    try:
        for key in ("nodes", "tasks_per_node"):
            if settings.launcher.get(key, 1) != 1:
                raise UsageError(f"hydra.launcher.{key} must be 1, since a job is one process; leave it out")
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    if (batch_size := settings.sweeper.get("max_batch_size")) is not None and batch_size < 1:
        raise UsageError(f"hydra.sweeper.max_batch_size must be 1 or more, not {batch_size}")
    if kind == "slurm" and (absent := [name for name in _SLURM_PROGRAMS if not shutil.which(name)]):
        raise UsageError(
            f"Slurm's {absent[0]} is not on the PATH; run this on a login node, or load Slurm's module. "
            "Without hydra/launcher, a sweep measures on this machine"
        )
    return Launcher(overrides, kind, batch_size)


def _compose(overrides: list[str], composer: Composer) -> DictConfig:
    name = next((word.partition("=")[2].strip("'") for word in overrides if "hydra/launcher=" in word), None)
    installed = [file.removesuffix(".yaml") for file in ConfigStore.instance().list("hydra/launcher")]
    try:
        settings: DictConfig = composer.config(overrides).hydra
    except UsageError as error:
        if re.search(r"find .*hydra/launcher/submitit_(slurm|local)'", str(error)):
            raise UsageError(
                f"hydra/launcher={name} needs a plugin that is not installed: "
                "pip install hydra-submitit-launcher (opsweep's `slurm` extra)"
            ) from None
        if name and name not in (valid := [*installed, *composer.catalog.options("hydra/launcher")]):
            hint = suggest(name, valid)
            raise UsageError(f"there is no launcher '{name}', or its plugin is not installed{hint}") from None
        if not name and "hydra.launcher." in str(error):
            raise UsageError(f"{error}; choose a launcher, as in hydra/launcher=submitit_slurm") from None
        raise
    return settings
