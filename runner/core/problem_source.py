"""The top-level sizes of a Python file, read and replaced without running it."""

import ast
import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import simpleeval


def parse(path: Path) -> ast.Module:
    return ast.parse(path.read_bytes(), str(path))


def defined_names(tree: ast.Module) -> set[str]:
    names = {getattr(node, "name", "") for node in ast.walk(tree)} | {
        getattr(node, "asname", "") for node in ast.walk(tree)
    }
    return names | {
        node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }


def sizes(tree: ast.Module) -> dict[str, Any]:
    """Each name that is given a whole number, or a tuple of them, that depends on no other name."""
    return {name: value for _, name, value in _assignments(tree)}


def with_sizes(tree: ast.Module, wanted: Mapping[str, Any]) -> ast.Module:
    """Assigns each of `wanted` again, straight after the file does."""
    body: list[ast.stmt] = []
    assigned = [(statement, name, value) for statement, name, value in _assignments(tree) if name in wanted]
    for statement in tree.body:
        body.append(statement)
        for name, usual in (rest for where, *rest in assigned if where is statement):
            value = (
                tuple(wanted[name])
                if isinstance(wanted[name], list) and isinstance(usual, list)
                else wanted[name]
            )
            body += [ast.copy_location(one, statement) for one in ast.parse(f"{name} = {value!r}").body]
    return ast.Module(body, [])


def _assignments(tree: ast.Module) -> Iterator[tuple[ast.stmt, str, Any]]:
    for statement in tree.body:
        if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
            continue
        for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
            pairs = [(target, statement.value)]
            if isinstance(target, ast.Tuple) and isinstance(statement.value, ast.Tuple):
                pairs = list(zip(target.elts, statement.value.elts, strict=False))
            for name, node in pairs:
                if isinstance(name, ast.Name) and (value := _size(node)) is not None:
                    yield statement, name.id, value


def _size(node: ast.expr) -> int | list[int] | None:
    with contextlib.suppress(Exception):  # it is not plain arithmetic
        value = simpleeval.EvalWithCompoundTypes(functions={}).eval(ast.unparse(node))
        if type(value) is int or (type(value) is tuple and value and all(type(one) is int for one in value)):
            return list(value) if isinstance(value, tuple) else value
    return None
