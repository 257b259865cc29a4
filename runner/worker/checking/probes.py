"""Values that can tell a wrong kernel from a right one where the declared inputs cannot."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from runner.core.case import Case
from runner.worker import inputs, torch_private
from runner.worker.arguments import dense_tensors, writable
from runner.worker.checking.closeness import MASK_BELOW
from runner.worker.op_case import OpCase

LARGE, END = 30, 8
# Of an input's elements, so many zeros are a pattern, as in a triangular matrix.
MANY_ZEROS = 0.1
# Fewer values than this may be in order by chance.
LEAST_SORTED = 8


def _uneven(normal: Tensor, bounded: bool, end: float) -> Tensor:
    """Signed values whose size differs from row to row. In a range, they rise along each axis."""
    for ramp in _along_each_axis(normal, lambda n: torch.linspace(0.5, 2, n, device="cpu")):
        normal = normal.add_(4 * (ramp - 1.25)) if bounded else normal.mul_(ramp)
    return _towards_the_bounds(normal) if bounded else normal


def _large(normal: Tensor, bounded: bool, end: float) -> Tensor:
    """Large enough for `exp` to overflow. In a range, they lie near its two ends."""
    return _towards_the_bounds(normal.mul_(LARGE)) if bounded else _with_ends(normal, end).mul_(LARGE)


def _ends(normal: Tensor, bounded: bool, end: float) -> Tensor:
    """The first and the last slice of each axis are a good share of any sum, of squares or of magnitudes."""

    def weights(n: int) -> Tensor:
        return torch.full([n], n**-0.75, device="cpu").index_fill_(
            0, torch.tensor([0, n - 1], device="cpu"), 1
        )

    normal = normal.add_(normal.sign(), alpha=0.5)
    for weight in _along_each_axis(normal, weights):
        normal.mul_(weight)
    return _with_ends(normal, end).div_(4).clamp_(-1, 1) if bounded else _with_ends(normal, end).mul_(END / 4)


def _negative(normal: Tensor, bounded: bool, end: float) -> Tensor:
    """A maximum that starts from zero is right until all its terms are below that."""
    sizes = normal.abs_().add_(0.25).mul_(-0.5)
    return _towards_the_bounds(sizes) if bounded else sizes


# `end` is the last value, in standard deviations. Each input has its own, or their difference would be zero.
PROBES = {"uneven": _uneven, "ends": _ends, "negative": _negative, "large": _large}


@dataclass(frozen=True)
class _Target:
    """A tensor that probes overwrite, with what they must keep of it."""

    tensor: Tensor
    domain: tuple[float, float] | None = None
    structure: Callable[[Tensor], Tensor] | None = None
    kept: Tensor | None = None  # where its own values stay
    constant: float | None = None  # of a module's, which only gets noise


class Probes:
    """Made while the arguments hold the declared inputs."""

    def __init__(self, case: Case, op_case: OpCase, values: tuple[Any, ...]) -> None:
        self._seed, self._targets = op_case.seed, dict[int, _Target]()
        entries = case.inputs if isinstance(case.inputs, list) else [{}] * len(values)
        held = {
            tensor.data_ptr()
            for position in case.fixed
            for tensor in dense_tensors(values[position : position + 1])
        }
        for entry, value in zip(entries, values, strict=True):
            for target in _targets(entry, value, op_case):
                if target.tensor.numel() and target.tensor.data_ptr() not in held:
                    self._targets.setdefault(target.tensor.data_ptr(), target)

    def __bool__(self) -> bool:
        return bool(self._targets)

    def write(self, probe: str, positive: bool) -> None:
        for place, target in enumerate(self._targets.values()):
            tensor, seed = target.tensor, self._seed + 1000 * (1 + list(PROBES).index(probe)) + place
            generator = torch.Generator(tensor.device).manual_seed(seed)
            normal = torch.randn(tensor.shape, generator=generator, dtype=torch.float32, device=tensor.device)
            end = 4 * (-0.7) ** (place % 4)
            if target.constant is not None:
                values = normal.tanh_().mul_((abs(target.constant) or 1) / 2).add_(target.constant)
            elif target.domain:
                values = _into(target.domain, PROBES[probe](normal, True, end), probe == "ends")
                values = inputs.cast_within(values, *target.domain, tensor.dtype)
            else:
                values = PROBES[probe](normal, False, end)
                values = values.abs_() if positive else values
                values = target.structure(values) if target.structure else values
                values = values.clamp_(-(most := min(torch.finfo(tensor.dtype).max, 1e38)), most)
            if target.kept is not None:
                values = torch.where(target.kept, tensor.float(), values)
            tensor.copy_(values)


def _targets(entry: Any, value: Any, case: OpCase) -> Iterator[_Target]:
    if isinstance(entry, list):
        for pair in zip(entry, value, strict=True):
            yield from _targets(*pair, case)
        return
    for leaf in () if entry.get("fixed") else torch_private.tree_leaves(value):
        if isinstance(leaf, nn.Module):
            yield from _constants(leaf)
            continue
        for tensor in (writable(one) for one in dense_tensors(leaf) if one.is_floating_point()):
            if "range" in entry:
                yield _Target(tensor, inputs.range_of(entry, case))
            elif entry.get("distribution") == "lognormal":
                yield _Target(tensor, structure=lambda values: values.abs_().add_(1e-3))
            elif tensor.numel() and (target := _as_found(tensor)):
                yield target


def _constants(module: nn.Module) -> Iterator[_Target]:
    """A kernel that ignores a norm's weight is right for as long as that weight is all ones."""
    buffers = set(map(id, module.buffers()))
    for leaf in (*module.parameters(), *module.buffers()):
        for tensor in (
            writable(one) for one in dense_tensors(leaf) if one.is_floating_point() and one.numel()
        ):
            low, high = map(float, torch.aminmax(tensor if tensor.element_size() > 1 else tensor.float()))
            if low == high and math.isfinite(low) and (id(leaf) not in buffers or low in (0, 1)):
                yield _Target(tensor, constant=low)


def _as_found(tensor: Tensor) -> _Target | None:
    """Keeps the structure that the values plainly have. None for whole numbers, such as labels."""
    values = tensor if tensor.element_size() > 1 else tensor.float()
    rows = torch.atleast_2d(values)
    rows = rows[(0,) * (rows.ndim - 2)][:16].float()  # enough to rule a structure out
    low, high = map(float, torch.aminmax(values))
    if low == high:
        one_signed = (lambda drawn: drawn.abs_().mul_(math.copysign(1, low))) if tensor.numel() == 1 else None
        return _Target(tensor, structure=one_signed) if math.isfinite(low) else None
    if not rows.frac().nan_to_num().any() and not values.frac().nan_to_num().any():
        return None

    kept = None
    if (has_zeros := int(values.count_nonzero()) <= (1 - MANY_ZEROS) * values.numel()) or not (
        low > MASK_BELOW and high < math.inf
    ):
        kept = ((values == 0) & has_zeros) | ~values.isfinite() | ((values == low) & (low <= MASK_BELOW))
    structure: Callable[[Tensor], Tensor] | None = None
    steps = rows.diff()
    if rows.shape[-1] > 1 and low >= 0 and torch.allclose(rows.sum(-1), rows.new_ones(()), atol=0.01):
        structure = lambda drawn: _normalised(drawn, kept)  # noqa: E731
    elif rows.shape[-1] >= LEAST_SORTED and steps.any() and ((steps >= 0).all() or (steps <= 0).all()):
        descending = bool((steps <= 0).all())
        structure = lambda drawn: drawn.sort(descending=descending).values  # noqa: E731
        kept = None
    elif values.ndim > 1 and values.shape[-1] == values.shape[-2] > 1 and torch.equal(values, values.mT):
        structure = lambda drawn: (drawn + drawn.mT) / 2  # noqa: E731
    return _Target(tensor, structure=structure, kept=kept)


def _normalised(drawn: Tensor, kept: Tensor | None) -> Tensor:
    sizes = drawn.abs_() if kept is None else drawn.abs_().masked_fill_(kept, 0)
    return sizes.div_(sizes.sum(-1, keepdim=True).clamp_(min=1e-30))


def _into(domain: tuple[float, float], values: Tensor, around_zero: bool) -> Tensor:
    """`values` are from -1 to 1. With `around_zero`, 0 stands for the point of the domain nearest to it."""
    low, high = domain
    if not around_zero:
        return values.add_(1).mul_((high - low) / 2).add_(low)
    centre = min(max(0, low), high)
    values = values.abs_() if centre == low else values.abs_().neg_() if centre == high else values
    return torch.where(values > 0, values * (high - centre), values * (centre - low)).add_(centre)


def _towards_the_bounds(values: Tensor) -> Tensor:
    """Into -1 to 1. They stay spread, since equal terms would all round one way in a long sum."""
    spread = values.mul(1000).frac_().abs_().mul_(-0.25).add_(1)
    return values.tanh_().mul_(spread)


def _along_each_axis(tensor: Tensor, make: Callable[[int], Tensor]) -> Iterator[Tensor]:
    for axis, size in enumerate(tensor.shape):
        if size > 1:
            yield make(size).to(tensor).view(size, *[1] * (tensor.ndim - axis - 1))


def _with_ends(values: Tensor, size: float) -> Tensor:
    values.view(-1)[0], values.view(-1)[-1] = -size * 0.75, size
    return values


# On a GPU these answer a value outside their domain with a device-side assertion.
_ASSERTING = (
    "binary_cross_entropy", "multinomial", "bernoulli", "poisson", "binomial", "__getitem__", "__setitem__",
    "gather", "take", "take_along_dim", "index_select", "index_add", "index_put", "index_copy", "scatter",
    "scatter_add", "scatter_reduce", "embedding", "one_hot", "nll_loss", "cross_entropy", "repeat_interleave",
)  # fmt: skip


class assertions_on_the_host(TorchFunctionMode):
    """Tries such functions on the CPU first, where a bad value is an ordinary exception."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tensors = [leaf for leaf in torch_private.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_a_slice = name.endswith("item__") and not any(
            isinstance(one, Tensor) for one in torch_private.tree_leaves(args[1])
        )
        if (name in _ASSERTING or name.removesuffix("_") in _ASSERTING) and tensors and not is_a_slice:
            on_host = torch_private.tree_map_only(
                Tensor, lambda one: one.detach().to("cpu", copy=True), (args, kwargs)
            )
            with torch.random.fork_rng(devices=[]):
                func(*on_host[0], **on_host[1])
        return func(*args, **kwargs)
