"""Whether an impl's result agrees with the reference's."""

import contextlib
import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.core.case import Function, Impl, PerOutput, name_of
from runner.core.errors import suggest
from runner.worker.checking import closeness, distribution, outputs
from runner.worker.checking.closeness import Mismatch, Tolerance
from runner.worker.checking.reference import Answer, ReferenceResult
from runner.worker.impls.lookup import find

TF32_RTOL = 4e-3
# Large values saturate a softmax, and right algorithms then differ far more than usual. That probe looks only
# for gross errors.
GROSS_RTOL = 0.1
_UNLIKE_PARAMETERS = "its parameters are not all the reference's, so some of their gradients are unchecked"
_TOO_FEW = "it has too few elements for a test of their distribution to say much"


@dataclass
class Verdict:
    """On a result that is right."""

    max_error: float | None = None
    is_telling: bool = True  # whether the result stood out from its own rounding errors
    notes: set[str] = field(default_factory=set)


def verify(impl: Impl, result: Any, expected: ReferenceResult) -> Verdict:
    """Raises `Mismatch`. The arguments are as the impl left them."""
    arguments, inplace = expected.arguments, (*impl.inplace, *expected.reference.stateful)
    arguments.guards.check()
    for position in arguments.changed():
        if position not in inplace:
            raise Mismatch(f"it changed argument {position}; if that is meant, say `inplace: [{position}]`")
    if impl.inplace and (result is None or expected.answer.result is None):
        written = [position for position in impl.inplace if position in expected.answer.written]
        result = outputs.picked(arguments.values, written or impl.inplace)
    try:
        return _custom(impl, result, expected) if impl.check else _Comparison(impl, expected).of(result)
    except Mismatch:
        if expected.probe and not _is_fair(impl, expected):
            return Verdict(is_telling=False)
        raise


def _is_fair(impl: Impl, expected: ReferenceResult) -> bool:
    """A probe asks nothing of an impl that the reference cannot do in the case's dtype."""
    if (native := expected.in_own_dtype()) and impl.check:
        with contextlib.suppress(Mismatch):
            return bool(_custom(impl, native.value(impl.inplace), expected))
        return False
    return native is not None


def _custom(impl: Impl, got: Any, expected: ReferenceResult) -> Verdict:
    check: Function = impl.check  # type: ignore[assignment]
    args = expected.arguments.originals() if impl.inplace else expected.arguments.values
    try:
        answer = find(check)(got, expected.answer.value(impl.inplace), args)
    except AssertionError as error:
        answer = " ".join(str(error).split()) or False
    if isinstance(answer, Tensor | np.ndarray | np.generic) and str(answer.dtype).endswith("bool"):
        answer = bool(answer.all())
    if answer is False or (isinstance(answer, str) and answer):
        raise Mismatch(answer or f"{name_of(check)} refused the result")
    if isinstance(answer, dict) and answer.keys() == {"max_error"}:
        return Verdict(float(answer["max_error"]))
    if answer is not None and not isinstance(answer, bool | str):
        raise TypeError(
            f"the check {name_of(check)} must return True, False or what is wrong, not {_kind(answer)}"
        )
    return Verdict()


class _Comparison:
    def __init__(self, impl: Impl, expected: ReferenceResult) -> None:
        self._impl, self._expected, self._reference = impl, expected, expected.reference
        self._inplace = (*impl.inplace, *self._reference.stateful)
        self._want, self._verdict = expected.answer.outputs(self._inplace), Verdict(0.0, is_telling=False)
        self._got: dict[str, Any] = {}

    def of(self, result: Any) -> Verdict:
        answer: Answer = self._expected.answer
        if answer.value() is None:
            raise Mismatch("the reference returns nothing and changes no argument, so nothing can be checked")
        changed = {n: self._expected.arguments.values[n] for n in answer.written if n in self._inplace}
        got, want = outputs.of_call(result, answer.backward, changed), self._want
        for name in got.keys() ^ want.keys():
            if name.startswith(outputs.PARAMETER):  # two modules may hold their weights in different forms
                del (got if name in got else want)[name]
                self._verdict.notes.add(_UNLIKE_PARAMETERS)
        if got.keys() != want.keys():
            raise Mismatch(f"it gave {', '.join(got) or 'nothing'}, expected {', '.join(want)}")
        if self._expected.not_finite and all(map(outputs.has_nothing_finite, want.values())):
            raise ValueError(
                "the reference gives only NaN or infinities for these inputs, so nothing can be checked"
            )
        for name in want:
            self._check_form(name, got[name], want[name])
        self._got = {name: outputs.as_real(one) for name, one in got.items() if isinstance(one, Tensor)}
        self._verdict.is_telling = not self._got
        for name, one in self._got.items():
            self._check_values(name, one, outputs.as_real(want[name]).to(one.device))
        return self._verdict

    def _check_form(self, name: str, got: Any, want: Any) -> None:
        if not isinstance(want, Tensor) or not isinstance(got, Tensor):
            if isinstance(want, Tensor) or isinstance(got, Tensor) or got != want:
                raise Mismatch(f"{name} is {_kind(got)}, expected {_kind(want)}")
            return
        is_baseline = self._reference.call.is_baseline
        if got.shape != want.shape:
            raise Mismatch(f"{name} has shape {list(got.shape)}, expected {list(want.shape)}")
        if got.dtype not in (dtypes := self._right_dtypes(name, want)):
            cure = "" if is_baseline else "; if that is meant, have the reference return it"
            raise Mismatch(
                f"{name} has dtype {got.dtype}, expected {' or '.join(sorted(map(str, dtypes)))}{cure}"
            )
        if is_baseline and got.device != want.device:
            raise Mismatch(f"{name} is on {got.device}, expected {want.device}")

    def _check_values(self, name: str, got: Tensor, want: Tensor) -> None:
        tolerance, verdict = self._tolerance(name), self._verdict
        try:
            error, is_telling = closeness.compare(
                name, got, want, tolerance, functools.partial(self._natural, name)
            )
        except Mismatch as mismatch:
            if not self._impl.random:
                raise Mismatch(f"{mismatch}{self._advice(name, got, want)}") from None
            distribution.compare(
                name, got, [one.to(got.device) for one in self._expected.draws(name)], tolerance.rtol
            )
            verdict.notes |= {_TOO_FEW} if got.numel() < distribution.ENOUGH_ELEMENTS else set()
            error, is_telling = 0.0, True
        verdict.max_error = max(verdict.max_error or 0.0, error)
        verdict.is_telling |= is_telling and not name.startswith("argument")  # state alone says little
        verdict.is_telling |= is_telling and self._expected.answer.result is None

    def _tolerance(self, name: str) -> Tolerance:
        rtol, atol = (self._given(stated, name) for stated in (self._impl.rtol, self._impl.atol))
        if not (dtype := self._got[name].dtype).is_floating_point:
            return Tolerance(rtol or 0, atol or 0)
        scale, dtypes = self._expected.scales.get(name, 0.0), (dtype, self._expected.case.dtype)
        terms = closeness.summed_terms(self._expected.arguments.shapes, self._got[name].shape)
        is_default = rtol is None and atol is None
        rtol = max(closeness.default_rtol(one, terms) for one in dtypes) if rtol is None else rtol
        if atol is not None:  # it was chosen for the declared inputs
            usual = self._reference.scales.get(name)
            return Tolerance(rtol, atol * (max(1, scale / usual) if self._expected.probe and usual else 1))
        if self._expected.probe == "large" and rtol:
            rtol, usual = max(rtol, GROSS_RTOL), self._reference.scales.get(name, 0.0)
            return Tolerance(
                rtol, rtol * max(closeness.scale_of(outputs.as_real(self._want[name]), math.inf), usual)
            )
        limits = torch.finfo(dtype)
        is_narrow = is_default and min(one.itemsize for one in dtypes) <= 2
        bias = max(closeness.BIAS, limits.eps / 2) if is_narrow else math.inf
        return Tolerance(rtol, rtol * scale + limits.tiny * limits.eps, bias)

    def _natural(self, name: str) -> list[closeness.Errors]:
        """A stated `atol` is the user's last word, except on a probe, where only exactness is."""
        rtol, atol = (self._given(stated, name) for stated in (self._impl.rtol, self._impl.atol))
        if (rtol == 0 and not atol) or atol == 0 or (atol is not None and not self._expected.probe):
            return []
        rtols = {other: self._tolerance(other).rtol for other in self._got}
        # An integer has no tolerance, so the tries must be sure to reach the edges that an impl's errors do.
        least = rtols[name] / 8 or closeness.default_rtol(self._expected.case.dtype) / 2
        if self._expected.probe == "large" and rtols[name]:  # enough to change which term wins a softmax
            least = GROSS_RTOL / 2
        return self._expected.natural_errors(rtols, least, self._inplace)[name]

    def _given(self, stated: PerOutput, name: str) -> float | None:
        if not isinstance(stated, dict):
            return stated
        found = None
        for key, value in stated.items():
            matches = [one for one in self._want if f"{one} ".startswith((f"{key} ", f"output {key} "))]
            if not (matches := matches or [one for one in self._want if (one, key) == ("output", "0")]):
                names = [one.removeprefix("output ") for one in self._want]
                raise ValueError(f"there is no output '{key}' to give a tolerance{suggest(key, names)}")
            found = value if name in matches else found
        return found

    def _right_dtypes(self, name: str, want: Tensor) -> set[torch.dtype]:
        if name in self._reference.dtypes or (
            self._reference.call.is_baseline and not self._reference.in_float64
        ):
            return {self._reference.dtypes.get(name, want.dtype)}
        given = self._expected.arguments.float_dtypes() or {self._expected.case.dtype}
        if not want.is_floating_point() or want.dtype in given:
            return {want.dtype}
        # A reference may answer in more precision than it asks of the impls.
        narrower = {dtype for dtype in given if dtype.itemsize < want.dtype.itemsize}
        return narrower | ({want.dtype} - {torch.float64}) or {want.dtype}

    def _advice(self, name: str, got: Tensor, want: Tensor) -> str:
        if self._reference.is_random:
            return (
                "; the op is random, and both got the same seed. If the impl has a generator of its own, "
                "`random: true` checks its distribution"
            )
        may_be_tf32 = got.dtype == torch.float32 and got.is_cuda and self._tolerance(name).rtol < TF32_RTOL
        atol = TF32_RTOL * self._expected.scales.get(name, 0)
        if may_be_tf32 and not closeness.errors_of(got, want, TF32_RTOL, atol).beyond:
            return f"; if it is meant to use TF32, give it `rtol: {TF32_RTOL}`"
        stand_in, own = self._reference.call, self._impl.call
        if stand_in.is_baseline and (own.function, own.source) == (stand_in.function, stand_in.source):
            if own.params.keys() == stand_in.params.keys() and repr(own.params) != repr(stand_in.params):
                label = self._impl.at(stand_in.params).label
                return (
                    f"; the reference is {label}, which may be the one that is wrong, so give a `reference`"
                )
            return "; the baseline differs from itself, so give the op a tolerance or a `check`"
        return ""


def _kind(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)[:80]
