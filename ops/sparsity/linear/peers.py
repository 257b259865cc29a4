"""torch's own sparse tensors and torchao's flows, as rivals."""

import functools
import importlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ops.backend.case import Case
from ops.backend.runtime.peers import why_not_loaded
from ops.sparsity.linear.bench import layer_of

_FLOWS = "torchao.sparsity.sparse_api"
_NEEDED = f"{_FLOWS}:SemiSparseWeightConfig", f"{_FLOWS}:BlockSparseWeightConfig"
_ADVICE = "these flows need torchao 0.15 to 0.18, so pip install 'torchao>=0.15,<0.19'"


def in_torch(case: Case, x: Tensor, weight: Tensor, bias: Tensor, pruned: Tensor) -> Callable[[], Tensor]:
    if case.variant == "semi":
        return functools.partial(functional.linear, x, torch.sparse.to_sparse_semi_structured(pruned), bias)
    return functools.partial(functional.linear, x, pruned.to_sparse_bsr((case.shape["blocksize"],) * 2), bias)


def in_torchao(case: Case, x: Tensor, weight: Tensor, bias: Tensor, pruned: Tensor) -> Callable[[], Tensor]:
    flows, layer = importlib.import_module(_FLOWS), layer_of(pruned.clone(), bias)
    semi = case.variant == "semi"
    flows.sparsify_(
        layer,
        flows.SemiSparseWeightConfig() if semi else flows.BlockSparseWeightConfig(case.shape["blocksize"]),
    )
    return functools.partial(layer, x)


def skip(case: Case) -> str | None:
    step = 16 if case.variant == "semi" else case.shape["blocksize"]
    if case.shape["in_features"] % step or case.shape["out_features"] % step:
        return f"it needs features that are multiples of {step}"
    if case.variant == "semi" and not case.shape["rows"]:
        return "it needs at least one row"
    if case.variant == "block" and case.device.type == "cuda" and (step < 16 or step & step - 1):
        return "on a GPU it needs blocks of a power of two, from 16"
    if case.device.type == "cpu" and case.dtype != torch.float32:
        return "on the CPU, torch multiplies sparse blocks only in float"
    return None


def skip_torchao(case: Case) -> str | None:
    return skip(case) or _why_rows_unsupported(case) or why_not_loaded("torchao", _ADVICE, *_NEEDED)


def _why_rows_unsupported(case: Case) -> str | None:
    """Its block kernel cuts the rows into equal tiles, which must be a power of two or at most 16."""
    if case.variant == "semi" or (rows := case.shape["rows"]) <= 16:
        return None
    tile = rows // max(rows // case.shape["blocksize"], 1)
    if rows % tile or tile & tile - 1:
        return f"at {rows} rows it fails or is wrong: use a power of two, or a multiple of the block size"
    return None
