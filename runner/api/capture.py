"""`runner.capture`: records a step in the caller's process."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.core.step import Step
from runner.execution import capture
from runner.report.capture import as_markdown
from runner.worker.capture import recording, requests

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class CaptureResult:
    folder: Path
    step: Step

    @property
    def operators(self) -> "pd.DataFrame":
        """A row for each operator, the longest first."""
        import pandas as pd

        step = self.step
        return pd.DataFrame(
            {"operator": one.callee.title, "op": one.op, "share": one.us / step.whole_us, "time_us": one.us}
            | {
                "calls": one.count,
                "shapes": len(one.cases),
                "least_us": step.least_us(one),
                "reason": one.callee.reason,
            }
            for one in step.operators
        )

    def __repr__(self) -> str:
        return f"<{self.step.captured_share:.1%} of a step's operator time, captured in {self.folder}>"


def run(
    step: Callable[[], Any],
    out: str | os.PathLike[str],
    modules: str | type | Iterable[str | type],
    top: int | None,
    share: float | None,
    data: bool,
) -> CaptureResult:
    listed = (
        modules.split(",")
        if isinstance(modules, str)
        else [modules]
        if isinstance(modules, type)
        else modules
    )
    names = [one.__name__ if isinstance(one, type) else str(one) for one in listed]
    request, step = capture.Request.checked(out, names, top, share, data), requests.checked(step)

    def record(folder: Path) -> Step:
        return recording.record(step, folder, request.modules, request.with_data)

    return CaptureResult(request.out, capture.capture(record, request, as_markdown))
