"""The worker's side of `dump_code` and `manual_code`. A file of conf/device/ names its `Editor`."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import torch

from runner.core.case import DeviceSpec
from runner.core.errors import UsageError
from runner.core.outcome import Mark, StepKind
from runner.worker.impls.sources import cuda
from runner.worker.measurement import Measurement, Observer, Step
from runner.worker.service import Worker


class Editor(Protocol):
    """Made from the folder to dump into and the edited files, before any kernel is loaded.

    Its errors are `ValueError`s.
    """

    loaded: set[str]  # the name of the file of each kernel that has been loaded
    # Edited code runs only while this is set, and it is given the file's name before each launch.
    on_launch: Callable[[str], None] | None

    def check(self, path: Path, device: torch.device) -> None: ...


class EditedCode(Observer):
    """Inputs, references and checks keep the generated code, so that an edit is never its own judge."""

    def __init__(self, worker: Worker, dump: Path | None, manual: tuple[Path, ...]) -> None:
        self._worker, self._files = worker, (dump, manual)
        self._editor: Editor | None = None
        self._launched: set[tuple[int, str]] = set()

    @contextlib.contextmanager
    def around_case(self, m: Measurement) -> Iterator[None]:
        self._trials = m.trials
        if m.case.device.editor:
            self._editor = self._worker.keep(m.case.device.editor, *self._files)
        try:
            yield
        finally:
            for name in self._editor.loaded if self._editor else ():
                self._worker.send(Mark(None, "kernels", name))

    def begin_step(self, step: Step) -> None:
        def on_launch(file: str) -> None:
            if (step.index, file) not in self._launched:  # sent first, since that code may never return
                self._launched.add((step.index, file))
                self._worker.send(Mark(step.index, "manual_code", file))

        if self._editor and step.kind == StepKind.IMPL:
            self._editor.on_launch = on_launch

    def check_step(self, step: Step) -> None:
        trial = self._trials.get(step.index) if step.kind == StepKind.IMPL and step.slow else None
        if (dump := self._files[0]) and trial and trial.call:
            cuda.write_ptx(trial.call.source, dump, trial.impl.label)

    def end_step(self, step: Step) -> None:
        if self._editor:
            self._editor.on_launch = None


def check(worker: Worker, device: DeviceSpec, files: tuple[Path | None, ...], sources: list[Path]) -> None:
    """Finds what is wrong with `sources`, the originals of the edited files, before anything is measured."""
    assert device.editor
    where = "dump_code" if not sources else "manual_code"
    try:
        editor: Editor = worker.keep(device.editor, *files)
        for where in map(str, sources):
            editor.check(Path(where), worker.timer(device).device.torch_device)
    except ValueError as error:
        raise UsageError(f"{where}: {error}") from None
