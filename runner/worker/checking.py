"""What the reference gives for a case's arguments, and whether an impl's result agrees."""

import contextlib
import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from runner.spec import Call, Impl
from runner.worker import closeness
from runner.worker.arguments import Arguments
from runner.worker.calls import bind, find
from runner.worker.case import Case
from runner.worker.closeness import Mismatch, Tolerance

# An output with no more elements than this says too little about its own scale: a sum may be near zero.
FEW_ELEMENTS = 64
TF32_RTOL = 4e-3
# An impl may be this many times as far off as the baseline is from itself in float64.
OWN_ERRORS = 3


class Expectation:
    """One reference's answer. Making it runs the reference, on copies of the arguments."""

    def __init__(
        self,
        reference: Call,
        case: Case,
        arguments: Arguments,
        backward: bool,
        fetch: Callable[[Any, torch.dtype], Any],
    ) -> None:
        self._fetch = fetch
        self._reference, self._case, self._arguments, self._backward = reference, case, arguments, backward
        after = Arguments(arguments.copy(widen=reference.in_float64))
        self._result = self._run(after.values, reference.in_float64)
        self._written, self._after = after.changed(), after.values
        self._outputs = _outputs(self._result, backward)

        if backward and all(gradient is None for gradient in self._result["gradients"]):
            raise ValueError("it gives no gradient, and this variant has `backward: true`")

        # In the case's own dtype, the baseline shows which dtypes are wanted and how much error is natural.
        self._dtypes: dict[str, torch.dtype] = {}
        self._own_errors: dict[str, float] = {}
        if reference.in_float64:
            with contextlib.suppress(Exception):
                self._study(_outputs(self._run(arguments.copy(), False), backward))
        self._wobble = self._measure_wobble()

    def verify(self, impl: Impl, result: Any) -> float | None:
        """Returns the largest error, or raises `Mismatch`. The arguments are as the impl left them."""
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

        got, want = _outputs(result, self._backward), _outputs(wanted, self._backward)
        for position in set(self._written) & set(impl.inplace):
            got |= _named(values[position], f"argument {position}")
            want |= _named(self._after[position], f"argument {position}")
        if got.keys() != want.keys():
            raise Mismatch(f"it gave {', '.join(got) or 'nothing'}, expected {', '.join(want)}")
        if all(map(_has_nothing_finite, want.values())):
            raise ValueError(
                "the reference gives only NaN or infinities for these inputs, so nothing can be checked"
            )
        return max((self._compare(impl, name, got[name], want[name]) for name in want), default=0.0)

    def _run(self, args: tuple[Any, ...], widened: bool) -> Any:
        case = dataclasses.replace(self._case, dtype=torch.float64) if widened else self._case
        result = self._fetch(bind(self._reference, case, args, self._backward)(), case.dtype)
        # It may be in a buffer that the impls write too.
        return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), result)

    def _study(self, native: dict[str, Any]) -> None:
        self._dtypes = {name: got.dtype for name, got in native.items() if isinstance(got, torch.Tensor)}
        for name, dtype in self._dtypes.items():
            if dtype.is_floating_point:
                rtol = closeness.default_rtol(dtype, 1)
                self._own_errors[name] = closeness.excess(native[name], self._outputs[name], rtol)

    def _measure_wobble(self) -> dict[str, float]:
        """How far each small output moves when the inputs move by their tolerance."""
        small = {
            name: want
            for name, want in self._outputs.items()
            if isinstance(want, torch.Tensor)
            and want.is_floating_point()
            and 0 < want.numel() <= FEW_ELEMENTS
        }
        wobble = dict.fromkeys(small, 0.0)
        for _ in range(2 if small else 0):
            shaken = Arguments(self._arguments.copy(widen=self._reference.in_float64))
            with contextlib.suppress(Exception):  # the reference may refuse what it is given
                for tensor in shaken.tensors():
                    if tensor.is_floating_point():
                        noise = (
                            torch.rand_like(tensor)
                            .sub_(0.5)
                            .mul_(2 * closeness.default_rtol(self._case.dtype, 1))
                        )
                        tensor.addcmul_(tensor.clone(), noise)
                moved = _outputs(self._run(shaken.values, self._reference.in_float64), self._backward)
                for name, want in small.items():
                    wobble[name] = max(wobble[name], float((moved[name] - want).abs().nan_to_num(0, 0).max()))
        return wobble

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
        if self._reference.in_float64 and (impl.call.path, impl.call.kwargs) == (
            self._reference.path,
            self._reference.kwargs,
        ):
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
            max(self._wobble.get(name, 0.0), OWN_ERRORS * self._own_errors.get(name, 0.0)) * rtol / usual
        )
        # An answer of zero must stay wrong, however ill-conditioned the problem or tiny its values.
        return Tolerance(rtol, rtol * scale + min(natural + limits.tiny * limits.eps, mean / 2), scale)


def spoil(result: Any) -> None:
    """Overwrites a checked result, so that whoever returns this memory next must really write it.

    Zeros stay: a buffer may have been given them once and for all.
    """
    for leaf in pytree.tree_leaves(result):
        if isinstance(leaf, torch.Tensor | np.ndarray):
            with contextlib.suppress(RuntimeError, TypeError, ValueError), torch.inference_mode():
                tensor = torch.as_tensor(leaf).detach()
                tensor.masked_fill_(tensor != 0, torch.nan if tensor.is_floating_point() else 0)


def _custom(path: str, got: Any, want: Any, args: tuple[Any, ...]) -> float | None:
    try:
        answer = find(path)(got, want, args)
    except AssertionError as error:
        answer = " ".join(str(error).split()) or False
    if isinstance(answer, torch.Tensor | np.ndarray | np.generic) and str(answer.dtype).endswith("bool"):
        answer = bool(answer.all())
    if answer is False or (isinstance(answer, str) and answer):
        raise Mismatch(answer or f"{path} refused the result")
    if isinstance(answer, dict) and answer.keys() == {"max_error"}:
        return float(answer["max_error"])
    if answer is not None and not isinstance(answer, bool | str):
        raise TypeError(f"the check {path} must return True, False or what is wrong, not {_kind(answer)}")
    return None


def _pick(values: tuple[Any, ...], positions: tuple[int, ...]) -> Any:
    return values[positions[0]] if len(positions) == 1 else [values[position] for position in positions]


def _outputs(result: Any, backward: bool) -> dict[str, Any]:
    if backward:
        gradients = {f"gradient {i}": gradient for i, gradient in enumerate(result["gradients"])}
        return _named(result["result"], "output") | {name: _plain(value) for name, value in gradients.items()}
    return _named(result, "output")


def _named(value: Any, name: str) -> dict[str, Any]:
    """The leaves of a nested result. A list, a tuple and a named tuple of the same leaves are alike."""
    if isinstance(value, dict):
        return {k: v for key, inner in value.items() for k, v in _named(inner, f"{name} {key}").items()}
    if isinstance(value, list | tuple):
        return _named(value[0], name) if len(value) == 1 else _named(dict(enumerate(value)), name)
    return {name: _plain(value)}


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic | numbers.Number):
        leaf = torch.from_numpy(np.array(leaf))
    if isinstance(leaf, torch.Tensor):
        return (
            leaf.detach()
            if type(leaf) is torch.Tensor and leaf.layout is torch.strided
            else leaf.to_dense().detach()
        )
    return leaf


def _has_nothing_finite(want: Any) -> bool:
    wide = isinstance(want, torch.Tensor) and want.dtype in closeness.RTOL
    return bool(wide and want.numel() and not want.isfinite().any())


def _kind(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)[:80]
