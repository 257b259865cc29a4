"""`op=sp24_mlp`: its inputs, references, check and counts."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear

from ops.backend.case import Case, chosen
from ops.sparsity import api, reference
from ops.sparsity.layer import BY_MAGNITUDE
from ops.sparsity.mlp import MICRO_BATCHES, Layer, Result, finished
from ops.sparsity.product import abilities, why_dense
from ops.sparsity.tensor import Sparse24Tensor

# The error as a share of the expected result, both in its largest element and in its 2-norm.
TOLERANCES = {torch.float16: 5e-3, torch.bfloat16: 2e-2, torch.float32: 1e-5}
_SIZES = ("rows", "in_features", "hidden", "out_features")


def inputs(case: Case) -> tuple[Tensor, Layer, Layer, Tensor | None]:
    """The layers are initialised as `nn.Linear`'s are. Only `fw` has no upstream gradient."""
    rows, inner, hidden, outer = (case.shape[name] for name in _SIZES)
    random = torch.Generator(case.device).manual_seed(case.seed)

    def empty(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=case.dtype, device=case.device)

    def layer(fan_out: int, fan_in: int) -> Layer:
        bound = 1 / math.sqrt(max(fan_in, 1))
        weight, bias = (
            one.uniform_(-bound, bound, generator=random).requires_grad_()
            for one in (empty(fan_out, fan_in), empty(fan_out))
        )
        return Layer(weight, bias if chosen(case, "bias", (False, True)) else None)

    x = empty(rows, inner).normal_(generator=random).requires_grad_()
    upstream = empty(rows, outer).normal_(generator=random) if case.variant != "fw" else None
    return x, layer(hidden, inner), layer(outer, hidden), upstream


def expected(
    x: Tensor,
    first: Layer,
    second: Layer,
    upstream: Tensor | None,
    *,
    prune: str = "",
    kept: Tensor | None = None,
) -> Result:
    """In the next wider dtype. `prune` is "weights" or "activations", and `kept` replaces their own mask."""
    given, wide = x.dtype, reference.wider(x.dtype)
    x = x.detach().to(wide).requires_grad_()
    first, second = (
        Layer(*(one if one is None else one.detach().to(wide).requires_grad_() for one in layer))  # type: ignore[arg-type]
        for layer in (first, second)
    )
    inner, outer = (
        reference.sparsify(one.weight, BY_MAGNITUDE) if prune == "weights" else one.weight
        for one in (first, second)
    )
    hidden, more = linear(x, inner, first.bias), {}
    if prune == "activations":
        more["kept"] = reference.mask(hidden.to(given)) if kept is None else kept
        hidden = hidden.where(more["kept"], 0)
    y = linear(gelu(hidden), outer, second.bias)
    return finished(y, x, first, second, None if upstream is None else upstream.to(wide)) | more


def expected_w24(*args: Any) -> Result:
    return expected(*args, prune="weights")


def expected_step(*args: Any, sparse: bool) -> Result:
    return expected(*args, prune="weights" * sparse)


def expected_act24(*args: Any) -> Result:
    return expected(*args, prune="activations")


def check(got: Result, want: Result, args: tuple[Any, ...]) -> str | dict[str, float]:
    """Rounding can flip a near-tie among activations, so an impl's own mask counts if that explains it."""
    x = args[0]
    if got.keys() != want.keys():
        return f"it gave {', '.join(got)}, expected {', '.join(want)}"
    if not got["y"].requires_grad:
        return "autograd did not record y"
    if "kept" in want and got["kept"].shape != want["kept"].shape:
        return f"its mask is {list(got['kept'].shape)}, expected {list(want['kept'].shape)}"
    if "kept" in want and not torch.equal(kept := _mask_of(got["kept"]), want["kept"]):
        if wrong := _unexplained_tiles(kept, want["kept"], x, args[1]):
            return f"{wrong} tiles of its mask differ by more than near-ties explain"
        want = expected(*args, prune="activations", kept=kept)
    errors = [0.0]
    for name in (name for name in want if name != "kept"):
        result, right = got[name].detach(), want[name].detach()
        if (result.shape, result.dtype) != (right.shape, x.dtype):
            return f"{name} is {result.dtype} {list(result.shape)}, expected {x.dtype} {list(right.shape)}"
        if right.numel():
            errors.append(float((error := result - right).abs().max()))
            if not errors[-1] <= (allowed := TOLERANCES[x.dtype] * float(right.abs().max())):
                return f"{name} is off by {errors[-1]:.3g}, and {allowed:.3g} is allowed"
            # An error in every element, such as a lost bias, can hide beneath the largest value.
            if (size := float(error.norm())) > (allowed := TOLERANCES[x.dtype] * float(right.norm())):
                return f"{name} is off by {size:.3g} in norm, and {allowed:.3g} is allowed"
    return {"max_error": max(errors)}


def flops(case: Case) -> int:
    """Those of the dense model, for every impl."""
    rows, inner, hidden, outer = (int(case.shape[name]) for name in _SIZES)
    return 2 * rows * hidden * (inner + outer) * {"fw": 1, "fwbw": 3, "step": 3 * MICRO_BATCHES}[case.variant]


def notes(case: Case) -> dict[str, list[str]]:
    if reason := why_dense(case.device, case.dtype):
        return {"notes": [f"its products fall back to masked dense ones: {reason}"]}
    direct = abilities(case.device).reads_our_layout
    return {"notes": [] if direct else ["its products fall back to compressing each matrix again, in torch"]}


def _mask_of(kept: Tensor) -> Tensor:
    if isinstance(kept, Sparse24Tensor):
        kept = api.sparsify24_like(
            torch.ones(kept.shape, dtype=kept.dtype, device=kept.device), kept, out_dense=True
        )
    return kept != 0


@torch.no_grad()
def _unexplained_tiles(got: Tensor, want: Tensor, x: Tensor, first: Layer) -> int:
    """Of the tiles that differ, those that are not greedy's to within rounding.

    Greedy's mask is the 2:4 one in which each pruned cell has two kept ones above it, in its row or column.
    """
    wide = reference.wider(x.dtype)
    hidden = linear(x.to(wide), *(one if one is None else one.to(wide) for one in first))  # type: ignore[arg-type]
    differs = (reference.tiles(got) != reference.tiles(want)).any(1)
    kept, values = (reference.tiles(*one)[differs].view(-1, 4, 4) for one in ((got, 0), (hidden, math.nan)))
    # The result's own rounding, that of partial sums which cuBLAS may keep in its dtype, and float32's.
    rounding, typical = 2 * torch.finfo(x.dtype).eps, hidden.abs().mean()
    slack = rounding * (values.abs() + typical) + 4 * TOLERANCES[torch.float32] * typical
    floor, rivals = (values - slack)[..., None], values.where(kept, math.nan)
    in_row, in_column = ((line >= floor).sum(3) >= 2 for line in (rivals[:, :, None], rivals.mT[:, None]))
    explained = (kept | in_row | in_column | values.isnan()).flatten(1).all(1)
    valid = (kept.sum(1) <= 2).all(1) & (kept.sum(2) <= 2).all(1)
    return int((~(explained & valid)).sum())
