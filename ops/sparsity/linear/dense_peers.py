"""Dense FP8 and dense INT4 layers, as rivals. Each is checked against its own quantised weight."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ops.backend.case import Case
from ops.backend.runtime.peers import why_not_loaded
from ops.backend.runtime.torch_private import scaled_mm
from ops.sparsity.linear import reference
from ops.sparsity.linear.bench import activation_bytes

FP8 = torch.float8_e4m3fn
_HUMMING = "humming.layer:HummingLayer"


def fp8(case: Case, x: Tensor, weight: Tensor, bias: Tensor) -> Callable[[], Tensor]:
    (left, left_scale), (right, right_scale) = _in_fp8(x), _in_fp8(weight)
    return functools.partial(
        scaled_mm, left, right.t(), left_scale, right_scale, bias, out_dtype=x.dtype, use_fast_accum=True
    )


def fp8_result(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    left, right = (codes.float() * scale for codes, scale in (_in_fp8(x), _in_fp8(weight)))
    return reference.product(x.dtype, left, right, bias)


def fp8_bytes(case: Case) -> int:
    return activation_bytes(case) + int(
        case.shape["in_features"] * (case.shape["out_features"] - case.shape["rows"])
    )


def skip_fp8(case: Case) -> str | None:
    if scaled_mm is None or torch.cuda.get_device_capability(case.device) < (8, 9):
        return "this torch or this GPU has no FP8 product"
    return _why_unfit(case, 16)


def int4(case: Case, x: Tensor, weight: Tensor, bias: Tensor, group_size: int) -> Callable[[], Tensor]:
    layer = _humming_layer(weight, bias, group_size)
    layer.transform()
    return functools.partial(layer, x)


def int4_result(x: Tensor, weight: Tensor, bias: Tensor, group_size: int) -> Tensor:
    layer = _humming_layer(weight, bias, group_size)
    return reference.product(x.dtype, x, layer.weight_schema.dequant_tensors(layer.state_dict()), bias)


def int4_bytes(case: Case) -> int:
    weights = case.shape["in_features"] * case.shape["out_features"]
    return activation_bytes(case) + int(weights // 2 + 2 * weights // case.shape["group_size"])


def skip_int4(case: Case) -> str | None:
    unfit = _why_unfit(case, max(case.shape["group_size"], 128))
    return unfit or why_not_loaded("humming", "it needs humming-kernels 0.1.19", _HUMMING)


def _in_fp8(values: Tensor) -> tuple[Tensor, Tensor]:
    """With one scale, which is torch's fastest form."""
    scale = values.abs().amax().float().clamp(min=1e-12) / torch.finfo(FP8).max
    return (values.float() / scale).to(FP8), scale


def _humming_layer(weight: Tensor, bias: Tensor, group_size: int) -> Any:
    config = {"dtype": "int4", "group_size": group_size}
    layer = pkgutil.resolve_name(_HUMMING)(*weight.shape, config, has_bias=True, torch_dtype=weight.dtype)
    layer.to(weight.device).load_from_unquantized(weight)
    layer.load_from_tensors({"bias": bias})
    return layer


def _why_unfit(case: Case, step: int) -> str | None:
    if case.shape["in_features"] % step or case.shape["out_features"] % step or not case.shape["rows"]:
        return f"it needs a row, and features that are multiples of {step}"
    return None
