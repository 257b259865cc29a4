"""Our kernels with the signatures of torch's convolution operators, as impls of a captured step."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ops.backend.case import Case, skip_without_compiler
from ops.depthwise import api, launches
from ops.depthwise.convert import why_slower
from ops.depthwise.options import Options


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *placement: Any) -> Tensor:
    return api.convolve((x, _by_channel(weight, x), None, bias), _options(x, *placement))


def convolution_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *rest: Any
) -> list[Tensor | None]:
    of_x, of_weight, of_bias = wanted = rest[-1]
    needed = of_x, of_weight, False, of_bias
    each = iter(launches.backward(gradient, x, _by_channel(weight, x), None, needed, _options(x, *rest)))
    found = [next(each) if is_wanted else None for is_wanted in wanted]
    return [found[0], None if found[1] is None else found[1].reshape(weight.shape), found[2]]


def skip(case: Case) -> str | None:
    """Why `convert_` would leave such a layer to torch."""
    shape = case.shape
    size, filters = shape["input"]["size"], shape["weight"]["size"]
    if len(size) != 4 or shape["transposed"] or not shape["groups"] == size[1] > 1:
        return "it is no depthwise convolution"
    return why_slower(filters[2:], _pair(shape["stride"]), _pair(shape["dilation"])) or skip_without_compiler(
        case
    )


def _by_channel(weight: Tensor, x: Tensor) -> Tensor:
    return weight if len(weight) == x.shape[1] else weight[:, 0].unflatten(0, (x.shape[1], -1))


def _options(x: Tensor, stride: list[int], padding: list[int], dilation: list[int], *unused: Any) -> Options:
    placement = _pair(stride), _pair(padding) * 2, _pair(dilation)
    return Options(*placement, "NCHW", api.has_channels_last(x), "", (None,) * 4)


def _pair(values: Sequence[int]) -> tuple[int, int]:
    return values[0], values[-1]
