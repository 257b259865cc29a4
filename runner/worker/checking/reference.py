"""What the reference gives for a case's arguments, and whether an impl's result agrees."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from runner.core.case import Call, Function, Impl, name_of
from runner.core.outcome import Timed
from runner.worker import torch_private
from runner.worker.arguments import Arguments
from runner.worker.checking import closeness, outputs
from runner.worker.checking.closeness import Mismatch, Tolerance
from runner.worker.impls import captured
from runner.worker.impls.binding import Parameters, bind
from runner.worker.impls.lookup import find
from runner.worker.op_case import OpCase

# An output with no more elements than this says too little about its own scale: a sum may be near zero.
FEW_ELEMENTS = 64
TF32_RTOL = 4e-3
# An impl may be this many times as far off as the baseline is from itself in float64.
OWN_ERRORS = 3
_UNLIKE_PARAMETERS = "its parameters are not all the reference's, so some of their gradients are unchecked"


class ReferenceResult:
    """One reference's answer. Making it runs the reference, on copies of the arguments."""

    def __init__(
        self,
        reference: Call,
        case: OpCase,
        arguments: Arguments,
        parameters: Parameters | None,
        fetch: Callable[[Any, torch.dtype], Any],
    ) -> None:
        """`parameters` is None unless the case runs the backward pass."""
        self._fetch, self._parameters, backward = fetch, parameters, parameters is not None
        self._reference, self._case, self._arguments, self._backward = reference, case, arguments, backward
        after = Arguments(arguments.copy(widen=reference.in_float64))
        self._result = self._run(after.values, reference.in_float64)
        self._written, self._after = after.changed(), after.values
        self._outputs = outputs.of_result(self._result, backward)

        if backward and all(
            one is None for name, one in self._outputs.items() if name.startswith("gradient")
        ):
            raise ValueError("it gives no gradient, and this variant has `backward: true`")

        # In the case's own dtype, the baseline shows which dtypes are wanted and how much error is natural.
        self._dtypes: dict[str, torch.dtype] = {}
        self._own_errors: dict[str, float] = {}
        if reference.in_float64:
            with contextlib.suppress(Exception):
                self._study(outputs.of_result(self._run(arguments.copy(), False), backward))
        self._sensitivity = self._input_sensitivity()

    def verify(self, impl: Impl, result: Any, timed: Timed) -> None:
        """Raises `Mismatch`, or gives `timed` the largest error. The arguments are as the impl left them."""
        if (error := self._largest_error(impl, result, timed.notes)) is not None:
            timed.max_error = max(error, timed.max_error or 0.0)

    def _largest_error(self, impl: Impl, result: Any, notes: list[str]) -> float | None:
        values = self._arguments.values
        for position in self._arguments.changed():
            if position not in impl.inplace:
                raise Mismatch(
                    f"it changed argument {position}; if that is meant, say `inplace: [{position}]`"
                )
        # What returns nothing has its answer in the arguments that it writes.
        wanted, written = self._result, impl.inplace or tuple(self._written)
        if wanted is None and written:
            wanted = _pick(self._after, written)
        if impl.inplace and (result is None or self._result is None):
            result = _pick(values, written)
        if impl.check:
            return _custom(
                impl.check, result, wanted, self._arguments.originals() if impl.inplace else values
            )
        if wanted is None:
            raise Mismatch("the reference returns nothing and changes no argument, so nothing can be checked")

        got, want = outputs.of_result(result, self._backward), outputs.of_result(wanted, self._backward)
        for position in set(self._written) & set(impl.inplace):
            got |= outputs.named(values[position], f"argument {position}")
            want |= outputs.named(self._after[position], f"argument {position}")
        for name in got.keys() ^ want.keys():
            if name.startswith(outputs.PARAMETER):  # two modules may hold their weights in different forms
                del (got if name in got else want)[name]
                notes += [_UNLIKE_PARAMETERS] * (_UNLIKE_PARAMETERS not in notes)
        if got.keys() != want.keys():
            raise Mismatch(f"it gave {', '.join(got) or 'nothing'}, expected {', '.join(want)}")
        if all(map(_has_nothing_finite, want.values())):
            raise ValueError(
                "the reference gives only NaN or infinities for these inputs, so nothing can be checked"
            )
        return max((self._compare(impl, name, got[name], want[name]) for name in want), default=0.0)

    def _run(self, args: tuple[Any, ...], widened: bool) -> Any:
        case = dataclasses.replace(self._case, dtype=torch.float64) if widened else self._case

        def work() -> Any:
            return bind(self._reference, case, args, self._parameters)()

        may_capture = widened and not isinstance(self._reference.function, str)
        result = self._fetch(
            captured.in_float64(work, args, self._case.dtype) if may_capture else work(), case.dtype
        )
        # It may be in a buffer that the impls write too.
        return torch_private.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), result)

    def _study(self, native: dict[str, Any]) -> None:
        self._dtypes = {name: got.dtype for name, got in native.items() if isinstance(got, torch.Tensor)}
        for name, dtype in self._dtypes.items():
            if dtype.is_floating_point:
                rtol = closeness.default_rtol(dtype, 1)
                self._own_errors[name] = closeness.excess(native[name], self._outputs[name], rtol)

    def _input_sensitivity(self) -> dict[str, float]:
        """How far each small output moves when the inputs move by their tolerance."""
        small = {
            name: want
            for name, want in self._outputs.items()
            if isinstance(want, torch.Tensor)
            and want.is_floating_point()
            and 0 < want.numel() <= FEW_ELEMENTS
        }
        sensitivity = dict.fromkeys(small, 0.0)
        for _ in range(2 if small else 0):
            perturbed = Arguments(self._arguments.copy(widen=self._reference.in_float64))
            with contextlib.suppress(Exception):  # the reference may refuse what it is given
                for tensor in perturbed.tensors():
                    if tensor.is_floating_point():
                        noise = (
                            torch.rand_like(tensor)
                            .sub_(0.5)
                            .mul_(2 * closeness.default_rtol(self._case.dtype, 1))
                        )
                        tensor.addcmul_(tensor.clone(), noise)
                moved = outputs.of_result(
                    self._run(perturbed.values, self._reference.in_float64), self._backward
                )
                for name, want in small.items():
                    sensitivity[name] = max(
                        sensitivity[name], float((moved[name] - want).abs().nan_to_num(0, 0).max())
                    )
        return sensitivity

    def _compare(self, impl: Impl, name: str, got: Any, want: Any) -> float:
        if not isinstance(want, torch.Tensor) or not isinstance(got, torch.Tensor):
            if isinstance(want, torch.Tensor) or isinstance(got, torch.Tensor) or got != want:
                raise Mismatch(f"{name} is {_kind(got)}, expected {_kind(want)}")
            return 0.0
        if got.shape != want.shape:
            raise Mismatch(f"{name} has shape {list(got.shape)}, expected {list(want.shape)}")
        if got.dtype not in (dtypes := self._right_dtypes(name, want)):
            cure = "" if self._reference.in_float64 else "; if that is meant, have the reference return it"
            expected = " or ".join(sorted(map(str, dtypes)))
            raise Mismatch(f"{name} has dtype {got.dtype}, expected {expected}{cure}")
        if self._reference.in_float64 and got.device != want.device:
            raise Mismatch(f"{name} is on {got.device}, expected {want.device}")
        want = want.to(got.device)
        if got.is_complex():
            got, want = (torch.view_as_real(tensor.resolve_conj()) for tensor in (got, want))
        tolerance = self._tolerance(impl, name, got.dtype, want)
        try:
            return closeness.largest_error(name, got, want, tolerance)
        except Mismatch as mismatch:
            raise Mismatch(f"{mismatch}{self._advice(impl, got, want, tolerance)}") from None

    def _advice(self, impl: Impl, got: torch.Tensor, want: torch.Tensor, tolerance: Tolerance) -> str:
        if got.dtype == torch.float32 and got.is_cuda and tolerance.rtol < TF32_RTOL:
            with contextlib.suppress(Mismatch):
                closeness.largest_error("", got, want, dataclasses.replace(tolerance, rtol=TF32_RTOL))
                return f"; if it is meant to use TF32, give it `rtol: {TF32_RTOL}`"
        if self._reference.in_float64 and impl.call.function == self._reference.function:
            return "; the baseline differs from itself in float64, so give the op a tolerance or a `check`"
        return ""

    def _right_dtypes(self, name: str, want: torch.Tensor) -> set[torch.dtype]:
        if name in self._dtypes:
            return {self._dtypes[name]}
        given = self._arguments.float_dtypes() or {self._case.dtype}
        if not want.is_floating_point() or want.dtype in given:
            return {want.dtype}
        # A reference may answer in more precision than it asks of the impls.
        narrower = {dtype for dtype in given if dtype.itemsize < want.dtype.itemsize}
        return narrower | ({want.dtype} - {torch.float64}) or {want.dtype}

    def _tolerance(self, impl: Impl, name: str, dtype: torch.dtype, want: torch.Tensor) -> Tolerance:
        if not dtype.is_floating_point:
            return Tolerance(impl.rtol or 0, impl.atol or 0)
        terms = max((tensor.numel() for tensor in self._arguments.tensors()), default=0) / max(
            want.numel(), 1
        )
        usual = max(closeness.default_rtol(kind, terms) for kind in (dtype, self._case.dtype))
        rtol = usual if impl.rtol is None else impl.rtol
        if impl.atol is not None:
            return Tolerance(rtol, impl.atol)
        (scale, mean), limits = closeness.scales_of(want), torch.finfo(dtype)
        natural = (
            max(self._sensitivity.get(name, 0.0), OWN_ERRORS * self._own_errors.get(name, 0.0)) * rtol / usual
        )
        # An answer of zero must stay wrong, however ill-conditioned the problem or tiny its values.
        return Tolerance(rtol, rtol * scale + min(natural + limits.tiny * limits.eps, mean / 2), scale)


def _custom(check: Function, got: Any, want: Any, args: tuple[Any, ...]) -> float | None:
    try:
        answer = find(check)(got, want, args)
    except AssertionError as error:
        answer = " ".join(str(error).split()) or False
    if isinstance(answer, torch.Tensor | np.ndarray | np.generic) and str(answer.dtype).endswith("bool"):
        answer = bool(answer.all())
    if answer is False or (isinstance(answer, str) and answer):
        raise Mismatch(answer or f"{name_of(check)} refused the result")
    if isinstance(answer, dict) and answer.keys() == {"max_error"}:
        return float(answer["max_error"])
    if answer is not None and not isinstance(answer, bool | str):
        raise TypeError(
            f"the check {name_of(check)} must return True, False or what is wrong, not {_kind(answer)}"
        )
    return None


def _pick(values: tuple[Any, ...], positions: tuple[int, ...]) -> Any:
    return values[positions[0]] if len(positions) == 1 else [values[position] for position in positions]


def _has_nothing_finite(want: Any) -> bool:
    wide = isinstance(want, torch.Tensor) and want.dtype in closeness.RTOL
    return bool(wide and want.numel() and not want.isfinite().any())


def _kind(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)[:80]
