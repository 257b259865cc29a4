"""`op=sparse_linear`: its inputs, counts and figures, and our impl."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from ops.backend.case import Case, skip_without_compiler
from ops.backend.runtime.checks import kernels_for
from ops.backend.runtime.tma_tiles import is_hopper
from ops.sparsity.linear import api, configs, formats, reference, tiling
from ops.sparsity.linear.weight import SparseWeight


def inputs(case: Case) -> tuple[Any, ...]:
    """The input, the unpruned weight and the bias; then the pruned weight, or int4's group size."""
    rows, inner, outer = (case.shape[name] for name in ("rows", "in_features", "out_features"))
    random = torch.Generator(case.device).manual_seed(case.seed)
    normal = functools.partial(torch.randn, generator=random, dtype=case.dtype, device=case.device)
    x, weight, bias = normal(rows, inner), normal(outer, inner) / math.sqrt(inner), normal(outer) / 10
    if case.variant == "semi":
        return x, weight, bias, reference.two_of_four(weight).contiguous()
    if case.variant == "block":
        api.prune_blocks_(
            layer := layer_of(weight.clone(), bias), case.shape["empty"], case.shape["blocksize"]
        )
        return x, weight, bias, layer.weight.detach()
    return (x, weight, bias, case.shape["group_size"]) if case.variant == "int4" else (x, weight, bias)


def layer_of(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def config_of(case: Case) -> object:
    if case.variant == "block":
        return configs.BlockSparseWeightConfig(case.shape["blocksize"])
    return config(case.variant, case.shape["group_size"])


def config(format: str, group_size: int) -> object:
    if format == "int4":
        return configs.Int4SemiSparseConfig(group_size)
    return configs.SemiSparseWeightConfig() if format == "semi" else configs.Int8SemiSparseConfig()


def converted(weight: Tensor, bias: Tensor | None, config: object) -> nn.Module:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "this model ")  # the row says so
        return api.sparsify_(layer_of(weight, bias), config)


def dense(case: Case, x: Tensor, weight: Tensor, bias: Tensor, *unused: object) -> Callable[[], Tensor]:
    return functools.partial(layer_of(weight, bias), x)


def ours(case: Case, x: Tensor, *rest: Any) -> Callable[[], Tensor]:
    return functools.partial(_converted(case, *rest), x)


def tunable(case: Case, x: Tensor, *rest: Any, **tile: int) -> Callable[[], Tensor]:
    """Zeros are the cost model's choice, so that a search does not depend on the last one's winners."""
    layer, kernels = _converted(case, *rest), kernels_for("ops.sparsity.linear", case.device)
    stored = cast(SparseWeight, layer.weight).stored
    if fallback := formats.fallback(stored):
        raise ValueError(f"it has no tiles: {fallback}")
    return functools.partial(kernels.linear, x, stored, layer.bias, tiling.Tile(**tile))


def skip_tunable(case: Case) -> str | None:
    tile = case.params["tile_rows"], case.params["strips"]
    if any(tile) and tile not in [one[:2] for one in tiling.TILINGS[case.variant]]:
        return "the kernel has no such tile"
    return skip_without_compiler(case) or (
        None if is_hopper(case.device) else "the kernel needs a Hopper GPU"
    )


def flops(case: Case) -> int:
    """Those of the dense layer, for every impl."""
    return 2 * math.prod(int(case.shape[name]) for name in ("rows", "in_features", "out_features"))


def dense_bytes(case: Case) -> int:
    return activation_bytes(case) + _dense_weight_bytes(case)


def our_bytes(case: Case) -> int:
    weight = cast(SparseWeight, _converted(case, *inputs(case)[1:]).weight)
    return activation_bytes(case) + weight.stored_bytes


def our_metrics(case: Case) -> dict[str, Any]:
    """`error` is the root mean square of the difference from the unpruned layer, over that of its result."""
    x, *rest = inputs(case)
    layer, unpruned = _converted(case, *rest), reference.dense(x, *rest)
    weight = cast(SparseWeight, layer.weight)
    fallback = formats.fallback(weight.stored)
    error = float((layer(x) - unpruned).norm() / unpruned.norm()) if len(x) else 0.0
    sizes = {"weight_bytes": weight.stored_bytes, "dense_bytes": _dense_weight_bytes(case)}
    return {**sizes, "error": error, "notes": [fallback] if fallback else []}


def _converted(case: Case, weight: Tensor, bias: Tensor, more: object = None) -> nn.Module:
    return converted(more if isinstance(more, Tensor) else weight, bias, config_of(case))


def activation_bytes(case: Case) -> int:
    rows, inner, outer = (int(case.shape[name]) for name in ("rows", "in_features", "out_features"))
    return (rows * (inner + outer) + outer) * case.dtype.itemsize


def _dense_weight_bytes(case: Case) -> int:
    return int(case.shape["in_features"] * case.shape["out_features"]) * case.dtype.itemsize
