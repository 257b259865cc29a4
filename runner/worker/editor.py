"""The worker's side of `dump_code` and `manual_code`. A file of conf/device/ names its `Editor`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch

from runner.config.schema import Device
from runner.errors import UsageError
from runner.protocol import CodeFiles
from runner.worker.calls import find
from runner.worker.clock import clock_for


class Editor(Protocol):
    """Made from the two fields of `CodeFiles`, before any kernel is loaded. Its errors are `ValueError`s."""

    loaded: set[str]  # the name of the file of each kernel that has been loaded
    # Edited code runs only while this is set, and it is given the file's name before each launch.
    on_launch: Callable[[str], None] | None

    def check(self, path: Path, device: torch.device) -> None: ...


def editor_for(device: Device, files: CodeFiles) -> Editor | None:
    return _editor(device.editor, files) if device.editor and files else None


def check(device: Device, files: CodeFiles, sources: tuple[Path, ...]) -> None:
    try:
        editor = editor_for(device, files)
    except ValueError as error:
        raise UsageError(f"{files.keys}: {error}") from None
    assert editor
    for path in sources:
        try:
            editor.check(path, clock_for(device).device)
        except ValueError as error:
            raise UsageError(f"{path}: {error}") from None


@functools.cache
def _editor(path: str, files: CodeFiles) -> Editor:
    editor: Editor = find(path)(files.dump, files.manual)
    return editor
