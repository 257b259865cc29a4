"""Compiled kernels on disk.

Numba's own cache looks only at the file that defines a kernel, so it serves old code after a helper is
edited. An entry here is keyed on every file that `sources` says the kernel can depend on.
"""

import contextlib
import hashlib
import inspect
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numba

from ops.backend.runtime import sources

_DIGEST_BYTES = hashlib.sha256().digest_size


def kernel_name(builder: Callable[..., object], choices: tuple[object, ...]) -> str:
    """Names one specialisation, in letters that suit a file and a linker symbol."""
    words = [builder.__module__, builder.__name__, *map(_word, choices)]
    return re.sub(r"\W+", "_", "_".join(words).replace("torch.", ""))


def _word(choice: object) -> str:
    return "_".join(map(_word, choice)) if isinstance(choice, tuple) else str(choice)


class Entry:
    """The place of one compiled kernel. `target` is whatever else the machine code depends on."""

    def __init__(self, builder: Callable[..., object], choices: tuple[object, ...], target: object) -> None:
        code = sources.digest(Path(inspect.getfile(builder)))
        key = repr((choices, target, code, numba.__version__, sys.version_info[:2]))
        digest = hashlib.sha256(key.encode()).hexdigest()[:20]
        self.name = kernel_name(builder, choices)
        self.path = _folder() / f"{self.name[:200]}-{digest}"

    def read(self) -> bytes | None:
        """Returns the stored code, or None where it is absent or damaged."""
        try:
            stored = self.path.read_bytes()
        except OSError:
            return None
        checksum, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return code if hashlib.sha256(code).digest() == checksum else None

    def write(self, code: bytes) -> None:
        draft = None
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            handle, draft = tempfile.mkstemp(dir=self.path.parent)
            with open(handle, "wb") as file:
                file.write(hashlib.sha256(code).digest() + code)
            os.replace(draft, self.path)
        except OSError as error:
            if draft:
                with contextlib.suppress(OSError):
                    os.unlink(draft)
            warnings.warn(
                f"cannot cache kernels in {self.path.parent} ({error.strerror}), so every process "
                "compiles them anew; set OPSWEEP_CACHE_DIR to a writable folder",
                stacklevel=1,
            )


def _folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "opsweep"
    return Path(os.environ.get("OPSWEEP_CACHE_DIR") or default) / "kernels"
