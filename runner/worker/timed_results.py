"""Checks the results of an impl's many calls on the declared inputs, most of them by their fingerprints."""

from typing import Any

import numpy as np
import torch

from runner.core.outcome import StepKind
from runner.worker import checks, torch_private
from runner.worker.arguments import is_dense
from runner.worker.checking import outputs, verdict
from runner.worker.checking.closeness import Mismatch
from runner.worker.checking.reference import ReferenceResult
from runner.worker.measurement import Measurement, Trial
from runner.worker.timers.base import UNCHECKED


class TimedResults:
    def __init__(self, m: Measurement) -> None:
        self._m = m
        self._expected: dict[int, ReferenceResult | None] = {}  # by the id of the `Call`, once it is needed
        self._doubtful: list[Any] = []
        self._inputs_were_changed = False

    def take(self, trial: Trial, result: Any) -> None:
        """Within the impl's step, as soon as its work is done. `judge` must follow that step."""
        if result is UNCHECKED:
            return
        m = self._m
        if not trial.is_lazy and (lazy := outputs.lazy_leaves(result, trial.impl.formats)):
            raise Mismatch(f"it began to return a {type(lazy[0]).__name__} while it was timed")
        fetched = m.device.fetch(result, m.op_case.dtype)
        if self._inputs_were_changed or checks.fingerprint_of(m, trial, fetched) not in trial.right_results:
            # The reference may write the same buffer, and work that is not done must stay so.
            self._doubtful = [torch_private.tree_map(_copied, fetched)]
            result = [leaf for leaf in torch_private.tree_leaves(result) if not _is_a_format(leaf)]
        trial.bound.discard(result)
        m.device.synchronize()

    def judge(self, trial: Trial, when: str) -> None:
        """A result with new bits may be right, as when sums are made in any order."""
        m, doubtful, self._doubtful = self._m, self._doubtful, []
        if doubtful and trial.index in m.trials:
            if not self._inputs_were_changed and set(m.arguments.changed()).difference(m.may_change(trial)):
                self._inputs_were_changed = True  # by any impl, so from now on each answers for its own turns
                m.note("an impl changed the inputs while they were being timed")
            else:
                self._verify(trial, doubtful.pop(), when)
            if trial.index not in m.trials or self._inputs_were_changed:
                m.restore()
        if trial.index in m.trials:
            trial.bound.reset()

    def _verify(self, trial: Trial, result: Any, when: str) -> None:
        m, key = self._m, id(trial.impl.reference)
        if key not in self._expected:
            self._expected[key] = checks.expect(m, trial, probe="")
        if (expected := self._expected[key]) and trial.index in m.trials:
            with m.step(StepKind.JUDGE, trial.index, when=when):
                checks.record(trial, verdict.verify(trial.impl, result, expected), is_probe=False)
                trial.right_results.add(checks.fingerprint_of(m, trial, result))


def _is_a_format(leaf: Any) -> bool:
    """Some cannot be copied."""
    return isinstance(leaf, torch.Tensor) and not is_dense(leaf)


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    return leaf.detach().clone() if is_dense(leaf) else leaf
