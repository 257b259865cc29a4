"""`runner.tune`: the command's search, for a function and tensors that the caller holds."""

import json
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from runner.api import sweep
from runner.api.result import TuneResult
from runner.config import params as config_params
from runner.config.op_schema import CODE_KEYS, SourceKeys
from runner.core.case import name_of
from runner.core.errors import UsageError
from runner.core.space import Constraint
from runner.execution.tuning import TuningSession

# The keywords that describe the impl that is tuned, and none of its rivals.
_ITS_OWN = ("compile", *SourceKeys.__annotations__)


def tune(
    impl: Any,
    args: Any = None,
    *,
    params: Mapping[str, Iterable[Any]] | None = None,
    where: Constraint | Iterable[Constraint] | None = None,
    budget: int | str = config_params.DEFAULT_TRIES,
    impls: Mapping[str, Any] | None = None,
    isolate: bool | None = None,
    out: str | os.PathLike[str] | None = None,
    dump_code: bool = False,
    **keys: Any,
) -> TuneResult:
    """Searches `params` for the fastest config of `impl` that is right. The result's `best` is that config.

    `impl` is any callable, or a dict of an op file's keys for one. `budget` is in tries, or a time
    such as "2m". The winner is timed beside `impls`, or else beside the `reference`. A worker measures,
    unless `isolate` is False. The other keywords are those of `runner.bench`. docs/tuning.md has the rest.
    """
    own = {key: keys.pop(key) for key in _ITS_OWN if key in keys} | {"params": params, "where": where}
    described = dict(impl) if isinstance(impl, Mapping) else {"call": impl}
    described |= {key: value for key, value in own.items() if value is not None}
    if not described.get("params"):
        raise UsageError('give the values to try, as in runner.tune(f, args=x, params={"block": [64, 128]})')
    config_params.budget(budget)

    if isinstance(kwargs := keys.get("kwargs"), Mapping):  # a param's default is for this impl alone
        described = {"kwargs": kwargs} | described
        keys["kwargs"] = {name: value for name, value in kwargs.items() if name not in described["params"]}
    if impls is None and (reference := keys.get("reference")):
        writes = {"inplace": described["inplace"]} if "inplace" in described else {}
        impls = {"reference": {"call": reference, "check": _is_the_reference, **writes}}
    name, rivals = _name_of(described), dict(impls or {})
    name = f"{name}_tuned" if name in rivals else name
    keys |= {"impl": [name], "budget": str(budget)}
    swept = sweep.run(
        {**rivals, name: described}, args, keys, isolate, out, 1, dump_code, None, "runner.tune"
    )
    assert isinstance(swept.session, TuningSession)
    result = TuneResult(swept.rows, swept.cases, swept.session.tracebacks, swept.session.records)
    stored = (pair for entry in result.entries for pair in entry["params"].items()) if out else ()
    for param in {param for param, value in stored if json.loads(json.dumps(value, default=str)) != value}:
        logging.getLogger(__name__).warning(
            f"tuned.json holds `{param}` as a text or a list, which is all that JSON has for its value"
        )
    return result


def _name_of(described: Mapping[str, Any]) -> str:
    code = next((described[key] for key in CODE_KEYS if key in described), "")
    name = Path(code).stem if "source" in described else name_of(code).rpartition(".")[2]
    return name if name.isidentifier() else "tuned"


def _is_the_reference(got: Any, want: Any, args: Any) -> bool:
    return True
