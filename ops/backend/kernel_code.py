"""Writes out the PTX of the CUDA kernels that are loaded, and launches edited PTX in their place.

conf/device/cuda.yaml names `Editor`, for `dump_code` and `manual_code`.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ops.backend.codegen import ptx_file
from ops.backend.runtime import driver
from ops.backend.runtime.checks import missing_for_cuda

if TYPE_CHECKING:
    from ops.backend.codegen.cuda_compile import Code
    from ops.backend.cuda import Kernel


class Editor:
    """Sees the kernels that this process loads from now on. A mistake in a file is a `ValueError`."""

    def __init__(self, dump: Path | None, manual: Sequence[Path]) -> None:
        if missing := missing_for_cuda():
            raise ValueError(missing)
        from ops.backend import cuda
        from ops.backend.codegen import cuda_compile

        self.loaded: set[str] = set()
        self.on_launch: Callable[[str], None] | None = None
        self._dump, self._manual = dump, {path.name: path for path in manual}
        self._assemble = cuda_compile.assemble
        self._kernels: dict[str, Kernel] = {}
        cuda.Kernel.intercept_loads(self._on_load)

    def check(self, path: Path, device: torch.device) -> None:
        """Finds what can be found before the file's kernel is built."""
        ptx = ptx_file.read(path)
        ptx_file.check_by_itself(ptx, path.name)
        self._assemble(ptx, torch.cuda.get_device_capability(device))

    def _on_load(self, kernel: "Kernel", code: "Code", device: int) -> Callable[..., int]:
        name = ptx_file.file_name(kernel.name)
        if self._kernels.setdefault(name, kernel).identity != kernel.identity:
            raise ValueError(f"two kernels would share the file {name}; give their builders distinct choices")
        self.loaded.add(name)
        start = driver.launch()
        if name in self._manual:
            try:
                ptx = ptx_file.read(self._manual[name])
                ptx_file.check_entry(ptx, kernel.name, ptx_file.entries(code.ptx)[kernel.name])
                code = self._assemble(ptx, torch.cuda.get_device_capability(device))
            except ValueError as error:
                raise ValueError(f"manual_code: {error}, in {name}") from None
            edited = driver.load(code.cubin, kernel.name, device, kernel.pool_bytes)
            start = self._replacing(start, edited, name)
        if self._dump:
            text = ptx_file.with_heading(code.ptx, kernel.name, code.resources, kernel.threads, kernel.fields)
            _write(self._dump / name, text)
        return start

    def _replacing(self, start: Callable[..., int], edited: ctypes.c_void_p, name: str) -> Callable[..., int]:
        def start_edited(config: object, function: ctypes.c_void_p, arguments: object, extra: object) -> int:
            if self.on_launch:
                self.on_launch(name)
                function = edited
            return start(config, function, arguments, extra)

        return start_edited


def _write(path: Path, text: str) -> None:
    """Whole or not at all, since a worker may be killed, and a launcher's workers share the folder."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{path.stem}.{os.getpid()}")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
