"""Reads one YAML file, as people and their editors save it."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from runner.core.errors import UsageError

MOST_BYTES = 1_000_000
MOST_VALUES = 200_000  # once aliases are expanded

# Text from a web page has no-break spaces where YAML needs plain ones.
_PASTED_SPACES = re.compile(r"(?:^|(?<=[:,\ufeff-]))[ \xa0]+", re.MULTILINE)
_PACKAGE_HEADER = re.compile(r"^\ufeff?#\s*@package:?\s+(\S+)", re.MULTILINE)
_MERGE, _NULL, _INT, _FLOAT = (f"tag:yaml.org,2002:{name}" for name in ("merge", "null", "int", "float"))


class _Loader(yaml.SafeLoader):
    """YAML as Python programmers expect it: `1e6` is a number, `010` is ten and `None` is null."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [
            (tag, pattern) for tag, pattern in resolvers if not tag.endswith(("timestamp", "int", "value"))
        ]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.buffer = _PASTED_SPACES.sub(lambda found: " " * len(found[0]), self.buffer)


class Document(NamedTuple):
    content: dict[str, Any]
    package: str | None  # of Hydra's `# @package` header


def _construct_int(_: yaml.SafeLoader, node: Any) -> int:
    return int(node.value.replace("_", ""), 16 if "x" in node.value else 10)


_Loader.add_implicit_resolver(_NULL, re.compile(r"None$"), ["N"])
_Loader.add_implicit_resolver(_INT, re.compile(r"[-+]?(\d[\d_]*|0x[\da-fA-F]+)$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    _FLOAT, re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor(_INT, _construct_int)


def read_yaml(path: Path) -> Document:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise UsageError(f"{path}: a YAML file may have at most 1 MB; write many cases as a `grid:`")
        loader = _Loader(data := path.read_bytes())
        header = _PACKAGE_HEADER.search(loader.buffer)
        root = loader.get_single_node()
        if root is not None:
            _inspect(root, {}, path)
        content = None if root is None else loader.construct_document(root)
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise UsageError(f"{path}:{line}: {error.reason}; save the file as plain text in UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        tab = "'\\t'" in (error.problem or "")
        problem = "YAML does not allow a tab here; use spaces" if tab else error.problem
        raise UsageError(f"{path}:{line}: {problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{path}: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise UsageError(f"{path}: it nests too deeply, or an alias contains itself") from None
    if content is None:
        raise UsageError(f"{path}: the file is empty")
    if not isinstance(content, dict):
        raise UsageError(f"{path}: expected lines of `key: value`, with a space after the colon")
    return Document(content, header[1] if header else None)


def _inspect(node: yaml.Node, sizes: dict[int, int], path: Path) -> int:
    """Makes keys text, refuses duplicates, and returns how many values `node` expands to."""
    if id(node) in sizes:
        return sizes[id(node)]
    children = node.value if isinstance(node, yaml.SequenceNode) else []
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, _ in node.value:
            where = f"{path}:{key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise UsageError(f"{where}: a key must be a plain name")
            if key.value in seen:
                raise UsageError(f"{where}: duplicate key '{key.value}'")
            if key.tag != _MERGE:
                key.tag = "tag:yaml.org,2002:str"
                seen.add(key.value)
        children = [value for _, value in node.value]
    sizes[id(node)] = 1 + sum(_inspect(child, sizes, path) for child in children)
    if sizes[id(node)] > MOST_VALUES:
        raise UsageError(f"{path}: with its aliases expanded it has more than {MOST_VALUES:,} values")
    return sizes[id(node)]
