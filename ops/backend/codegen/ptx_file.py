"""A kernel's PTX as a file that a person reads and edits: its name, its heading, and what must not change."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

# File systems take 255 bytes, and editors add suffixes of their own.
LONGEST_STEM = 200
_DIGEST_LETTERS = 12

_HEADING = re.compile(r"^//\|.*\n", re.MULTILINE)
_LISTED_KERNEL = re.compile(r"^//\| kernel: (\w+)", re.MULTILINE)
_LISTED_PARAMETER = re.compile(r"^//\| param_\d+: (\S+)", re.MULTILINE)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?")


def file_name(kernel: str) -> str:
    if len(kernel) > LONGEST_STEM:
        digest = hashlib.sha256(kernel.encode()).hexdigest()[:_DIGEST_LETTERS]
        kernel = f"{kernel[: LONGEST_STEM - _DIGEST_LETTERS - 1]}_{digest}"
    return f"{kernel}.ptx"


def with_heading(ptx: str, kernel: str, resources: str, threads: int, fields: Sequence[str]) -> str:
    """`resources` is the assembler's log, and `fields` says what each parameter is."""

    def figures(pattern: str) -> list[int]:
        return [int(number) for number in re.findall(pattern, resources, re.IGNORECASE)]

    # The log has ptxas's figures for each function, and then the linker's, which include what is called.
    registers, shared = (max(figures(it), default=0) for it in (r"used (\d+) registers", r"(\d+) bytes smem"))
    stores, loads = (sum(figures(rf"(\d+) bytes spill {kind}")) for kind in ("stores", "loads"))
    parameters = enumerate(zip(entries(ptx)[kernel], fields, strict=True))
    lines = [
        f"kernel: {kernel}",
        f"threads: {threads} in a block",
        f"registers: {registers} for each thread",
        f"shared memory: {shared} bytes",
        f"spills: {stores} bytes stored, {loads} bytes loaded",
        *(f"param_{number}: {kind} {field}" for number, (kind, field) in parameters),
    ]
    return "".join(f"//| {line}\n" for line in lines) + _HEADING.sub("", ptx)


def read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(error.strerror) from None
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None


def entries(ptx: str) -> dict[str, list[str]]:
    """The types of the parameters of each entry point."""
    return {
        name: [
            "".join(re.findall(r"\.[bfsu]\d+\b|\[.*\]", parameter))
            for parameter in parameters.split(",")
            if parameter.strip()
        ]
        for name, parameters in _ENTRY.findall(_COMMENT.sub("", ptx))
    }


def check_by_itself(ptx: str, name: str) -> None:
    """Holds a file called `name` against its own heading, since its kernel is not known until it is built."""
    listed = _LISTED_KERNEL.findall(ptx)
    if not (kernels := listed[:1] or list(entries(ptx))):
        raise ValueError("it has no `.entry`; start from a file that dump_code=true wrote")
    kernel = next((one for one in kernels if file_name(one) == name), None)
    if kernel is None:
        raise ValueError(
            f"its name does not match the kernel that it holds; did you mean '{file_name(kernels[0])}'?"
        )
    check_entry(ptx, kernel, _LISTED_PARAMETER.findall(ptx) or None)


def check_entry(ptx: str, kernel: str, parameters: list[str] | None) -> None:
    """The launch finds the entry point by its name, and packs the arguments that the generated one takes."""
    found = entries(ptx)
    if kernel not in found:
        raise ValueError(f"its entry point must be called {kernel}, and it has {', '.join(found) or 'none'}")
    if parameters is None:
        return
    rule = "the parameters must stay as dump_code=true writes them"
    if len(found[kernel]) != len(parameters):
        raise ValueError(f"{rule}: it has {len(found[kernel])}, and the kernel takes {len(parameters)}")
    for number, (given, wanted) in enumerate(zip(found[kernel], parameters, strict=True)):
        if given != wanted:
            raise ValueError(f"{rule}: param_{number} is {given}, and the kernel takes {wanted}")
