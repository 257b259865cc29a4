"""Arithmetic and comparisons over shape fields and params, as an op file writes them."""

import ast
import functools
from collections.abc import Mapping
from typing import Any

from runner.core.errors import UsageError, describe, suggest

Expression = str | int | float

FUNCTIONS = {"cdiv": lambda a, b: -(-a // b), "min": min, "max": max, "abs": abs}


@functools.cache
def names_in(expression: Expression) -> frozenset[str]:
    nodes = list(ast.walk(_parsed(expression)))
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    for function in map(ast.unparse, called):
        if function not in FUNCTIONS:
            raise UsageError(f"`{expression}`: unknown function '{function}'{suggest(function, FUNCTIONS)}")
    return frozenset(node.id for node in nodes if isinstance(node, ast.Name) and node not in called)


def evaluate(expression: Expression, names: Mapping[str, Any]) -> Any:
    for name in names_in(expression).difference(names):
        raise UsageError(f"`{expression}`: unknown name '{name}'{suggest(name, names)}")
    (evaluator := _evaluator()).names = names
    try:
        return evaluator.eval(str(expression), _parsed(expression))
    except Exception as error:
        used = ", ".join(f"{name}={names[name]!r}" for name in sorted(names_in(expression)))
        raise UsageError(f"`{expression}` fails at {used}: {describe(error)}") from error


@functools.cache
def _parsed(expression: Expression) -> ast.expr:
    try:
        return ast.parse(str(expression).strip(), mode="eval").body
    except SyntaxError as error:
        hint = "; write `and` and `or`, as in Python" * any(op in str(expression) for op in ("&&", "||"))
        raise UsageError(f"cannot read `{expression}`: {error.msg}{hint}") from None


@functools.cache
def _evaluator() -> Any:
    import simpleeval

    return simpleeval.EvalWithCompoundTypes(functions=dict(FUNCTIONS))
