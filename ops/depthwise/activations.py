"""The activations that a kernel can apply to its results."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn import functional

if TYPE_CHECKING:  # which imports Numba
    from ops.backend.codegen.staging import Reals

IN_TORCH: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "relu6": functional.relu6,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "hardswish": functional.hardswish,
}
# Formula 7.1.26 of Abramowitz and Stegun gives erfc to 1.5e-7.
_ERFC_STEP = 0.3275911
_ERFC_SERIES = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0)


def _relu6(x: "Reals") -> "Reals":
    return x.at_least(x.filled(0)).at_most(x.filled(6))


def _hardswish(x: "Reals") -> "Reals":
    return x * _relu6(x + x.filled(3)) * x.filled(1 / 6)


def _silu(x: "Reals") -> "Reals":
    return x * ((x * x.filled(-1)).exp() + x.filled(1)).reciprocal()


def _gelu(x: "Reals") -> "Reals":
    """A ReLU, less the size times the normal distribution's tail."""
    size = x.at_least(x * x.filled(-1)).at_most(x.filled(12))
    step = size.muladd(x.filled(_ERFC_STEP / math.sqrt(2)), x.filled(1)).reciprocal()
    series = functools.reduce(
        lambda total, term: total.muladd(step, term), (x.filled(-term / 2) for term in _ERFC_SERIES)
    )
    return (size * series).muladd((size * size * x.filled(-0.5)).exp(), x.at_least(x.filled(0)))


# In float32. Every kernel has a ReLU, which a flag turns on; each of these makes a kernel of its own.
STAGED = {"relu6": _relu6, "silu": _silu, "gelu": _gelu, "hardswish": _hardswish}
