"""Which source files a kernel's machine code can depend on.

Every file of the kernel's family and of the backend counts, unless its name marks it as benchmark code. Such
a file counts too once the kernel's module imports it, directly or through others. So a new file, or a new
import, can cost a compilation but cannot leave old code in use.
"""

import ast
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path

OPS = Path(__file__).parents[2]
# Inputs, checks, references and rivals.
BENCHMARK_MODULES = frozenset({
    "bandwidth", "bench", "case", "fbgemm", "mlp", "mlp_bench", "opencl_bench", "peers", "pipeline",
    "reference", "torch_form",
})  # fmt: skip


@functools.cache
def digest(file: Path) -> str:
    """Of the sources of the kernels that `file` defines."""
    hashes = [hashlib.sha256(source.read_bytes()).digest() for source in sorted(dependencies(file))]
    return hashlib.sha256(b"".join(hashes)).hexdigest()


def dependencies(file: Path) -> set[Path]:
    """For a kernel outside `ops`, every file beside its own takes the place of a family."""
    inside = OPS in file.parents
    own = _kernel_files(file.relative_to(OPS).parts[0]) if inside else set(file.parent.glob("*.py"))
    return own | _kernel_files("backend") | _imported_from(file)


def _kernel_files(package: str) -> set[Path]:
    return {file for file in (OPS / package).rglob("*.py") if file.stem not in BENCHMARK_MODULES}


def _imported_from(start: Path) -> set[Path]:
    found: set[Path] = set()
    pending = [start] if start.is_file() else []  # a notebook's cell has no file
    while pending:
        if (file := pending.pop()) not in found:
            found.add(file)
            pending += imports_of(file)
    return found


@functools.cache
def imports_of(file: Path) -> frozenset[Path]:
    """The files that `file` imports anywhere in it: those of `ops`, and those that relative imports name."""
    found: set[Path] = set()
    for statement in _statements(ast.parse(file.read_bytes())):
        if isinstance(statement, ast.Import):
            paths = [OPS.parent.joinpath(*alias.name.split(".")) for alias in statement.names]
            # `import ops.a.b` binds `ops`, and so also gives access to `ops.a`.
            paths += [parent for path in paths for parent in path.parents]
            found.update(*(_module_file(path) for path in paths if path.is_relative_to(OPS)))
        elif isinstance(statement, ast.ImportFrom):
            root = file.parents[statement.level - 1] if statement.level else OPS.parent
            module = root.joinpath(*(statement.module or "").split("."))
            if statement.level or module.is_relative_to(OPS):
                found.update(
                    *(_module_file(module / it.name) or _module_file(module) for it in statement.names)
                )
    return frozenset(found)


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """`ast.walk` without the expressions, which are most of a file and hold no import."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield child
            yield from _statements(child)


def _module_file(path: Path) -> list[Path]:
    return [file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()]
