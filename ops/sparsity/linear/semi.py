"""2:4 weights. The one part has a row for each 16 bits of the dtype, in `ops.sparsity.layout`'s form."""

import torch
from torch import Tensor
from torch.nn import functional

from ops.sparsity import matrix
from ops.sparsity.layout import ALGORITHMS, compressed_length, values_in
from ops.sparsity.linear.stored import StoragePlan, Stored, Unconvertible, damaged
from ops.sparsity.matrix import Matrix, Pattern
from ops.sparsity.product import abilities, product, why_dense

LARGEST_IN_ROWS = ALGORITHMS["largest_abs_notranspose"]
# A product in one direction reads no mask.
_NO_MASKS = torch.empty(0, dtype=torch.int32, device="cpu")


def store(weight: Tensor, size: int = 0) -> Stored:
    groups = functional.pad(weight != 0, (0, -weight.shape[1] % 4)).reshape(-1, 4)
    if overfull := int((groups.sum(1, dtype=torch.uint8) > 2).sum()):
        raise Unconvertible(
            f"its weight is not 2:4, as {overfull} of its {len(groups)} groups of four have more than two "
            "values: prune it first, with apply_fake_sparsity(model)"
        )
    return Stored("semi", (len(weight), weight.shape[1]), weight.dtype, 0, (compressed(weight),))


def plan(stored: Stored) -> StoragePlan:
    planes = stored.dtype.itemsize // 2
    return [((planes, compressed_length(*stored.shape)), stored.dtype if planes == 1 else torch.float16)]


def check(stored: Stored) -> None:
    for plane in stored.parts[0]:
        check_positions(split(plane)[1])


def check_positions(positions: Tensor) -> None:
    """The tensor cores fault unless each group names two places, in order."""
    pairs = positions.view(torch.uint8)
    if any((pairs >> shift & 3 >= pairs >> shift + 2 & 3).any() for shift in (0, 4)):
        raise damaged("it has a group whose positions are out of order")


def dense(stored: Stored) -> Tensor:
    planes = [_matrix(plane, stored.shape).dense() for plane in stored.parts[0]]
    return planes[0] if len(planes) == 1 else _stacked(planes, 2).view(stored.dtype)[:, :, 0]


def linear(x: Tensor, stored: Stored, bias: Tensor | None) -> Tensor:
    if stored.dtype == torch.float32:
        return functional.linear(x, dense(stored), bias)
    return product(x, _matrix(stored.parts[0][0], stored.shape).t(), bias)


def fallback(device: torch.device, dtype: torch.dtype) -> str:
    if why_dense(device, dtype):
        return "it falls back to making the dense weight at each call"
    again = "" if abilities(device).reads_our_layout else ", and to compressing the weight again at each call"
    return f"it falls back to cuSPARSELt{again}"


def compressed(weight: Tensor) -> Tensor:
    pattern = matrix.pattern_of(weight, LARGEST_IN_ROWS)
    return _stacked([matrix.under(pattern, plane, False).compressed() for plane in _planes(weight)])


def split(form: Tensor) -> tuple[Tensor, Tensor]:
    """A compressed row's values, and their positions as int16."""
    count = values_in(len(form))
    return form[:count], form[count:].view(torch.int16).clone()


def joined(values: Tensor, positions: Tensor, shape: tuple[int, int]) -> Stored:
    planes = [
        torch.cat([plane.view(torch.int16), positions]).view(plane.dtype)
        for plane in _planes(values.flatten())
    ]
    return Stored("semi", shape, values.dtype, 0, (_stacked(planes),))


def _stacked(planes: list[Tensor], dim: int = 0) -> Tensor:
    """As integers, which autocast leaves alone."""
    return torch.stack([plane.view(torch.int16) for plane in planes], dim).view(planes[0].dtype)


def _planes(values: Tensor) -> tuple[Tensor, ...]:
    """The kernels move 16 bits at a time, and never look at them."""
    if values.dtype.itemsize == 2:
        return (values,)
    return values.reshape(-1).contiguous().view(torch.float16).view(*values.shape, 2).unbind(-1)


def _matrix(form: Tensor, shape: tuple[int, int]) -> Matrix:
    return Matrix(Pattern(_NO_MASKS, *shape, two_way=False), [form])
