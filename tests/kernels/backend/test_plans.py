import pytest
import torch

from ops.backend.runtime import plans


@pytest.fixture
def made():
    return []


@pytest.fixture
def scaled(made):
    def make(tensors, factor):
        made.append(factor)
        return lambda x, y: (x.is_contiguous() and y.is_contiguous(), x * factor)

    return plans.planned(make, batched=[0])


def test_batches_of_any_size_reuse_the_plan_also_when_two_kinds_alternate(scaled, made):
    for rows, dtype in enumerate([torch.half, torch.float] * 2):
        assert scaled((torch.ones(rows, dtype=dtype), torch.ones(2)), (5,))[1].tolist() == [5] * rows
    assert made == [5, 5]


def test_only_a_batched_size_may_change(scaled, made):
    for size in (2, 3):
        scaled((torch.ones(1), torch.ones(size)), (5,))
    assert made == [5, 5]


def test_a_stride_that_is_harmless_in_one_row_is_not_trusted_in_more(scaled):
    for rows in (1, 3):
        assert scaled((torch.ones(2 * rows)[::2], torch.ones(2)), (5,))[0]


@pytest.mark.parametrize(
    "other",
    [
        torch.ones(2, 2),
        torch.ones(4, dtype=torch.int32),
        torch.ones(8)[::2],
        torch.ones(4, device="meta"),
        torch.ones(4, requires_grad=True),
    ],
)
@pytest.mark.parametrize("place", [0, 1])
def test_a_tensor_of_another_kind_is_checked_again(scaled, made, other, place):
    tensors = [torch.ones(4), torch.ones(4)]
    scaled(tuple(tensors), (1,))
    tensors[place] = other
    assert scaled(tuple(tensors), (1,))[0]
    assert len(made) == 2


def test_other_scalars_get_a_plan_of_their_own_and_the_plans_are_bounded(scaled, made, monkeypatch):
    monkeypatch.setattr(plans, "MOST_SCALARS", 2)
    for factor in (1, 2, 1, 3, 1):
        assert scaled((torch.ones(1), torch.ones(1)), (factor,))[1].item() == factor
    assert made == [1, 2, 3, 1]


def test_a_plan_allocates_on_the_device_of_its_tensors(device):
    def make(tensors):
        empty = plans.allocator(tensors[0].device)
        return lambda x: empty((2, 3), (3, 1), torch.half)

    call = plans.planned(make)
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    for place in 2 * (gpus if device.type == "cuda" else ["cpu"]):
        new = call((torch.ones(1, device=place),), ())
        assert (new.shape, new.dtype, new.device) == ((2, 3), torch.half, torch.device(place))
