import functools

import pytest
import torch

import runner

bench = functools.partial(runner.bench, timing={"iters": 1, "warmup": 0}, reference=torch.neg)


def beyond(tensor):
    """The element after its last, which is an error without a guard zone."""
    return tensor.as_strided([1], [1], tensor.storage_offset() + tensor.numel())


def past_an_empty_output(x):
    beyond(y := torch.neg(x, out=torch.empty_like(x))).zero_()
    return y


def past_a_computed_output(x):
    beyond(y := -x).fill_(torch.nan)
    return y


def past_a_workspace(x):
    beyond(x.new_empty(3)).zero_()
    return -x


def past_an_input(x):
    beyond(x).zero_()
    return -x


def past_a_buffer(case, x):
    y = torch.empty_like(x)
    return lambda: (beyond(y).zero_(), torch.neg(x, out=y))[1]


@torch.library.custom_op("guards::overruns", mutates_args=())
def past_inside_a_custom_operator(x: torch.Tensor) -> torch.Tensor:
    return past_an_empty_output(x)


@pytest.mark.parametrize(
    ("impl", "words"),
    [
        (past_an_empty_output, "4 bytes past the end of a torch.float32 tensor of shape [1001]"),
        (past_a_computed_output, "past the end of a torch.float32 tensor"),
        (past_a_workspace, "of shape [3]"),
        (past_an_input, "4 bytes past the end of argument 0"),
        ({"setup": past_a_buffer}, "that it allocated"),
        (past_inside_a_custom_operator, "that it allocated"),
        (lambda x: -x + beyond(x), "depends on what lies past the end of an input"),
        (lambda x: -x + beyond(x).nan_to_num(0).clamp(0, 1), "depends on what lies past"),
        (lambda x: -x + beyond(x).nan_to_num(0).clamp(-1, 0), "depends on what lies past"),
    ],
)
def test_an_access_just_past_a_tensor_is_wrong(device, impl, words):
    rows = bench({"other": impl, "right": torch.neg}, args=torch.randn(1001, device=device)).rows
    assert list(rows["status"]) == ["wrong", "ok"], rows["reason"][0]
    assert words in rows["reason"][0]


def test_a_write_past_a_slice_is_wrong():
    rows = bench({"other": past_an_input}, args=torch.randn(99)[:9]).rows
    assert "past the end of argument 0" in rows["reason"][0]


@pytest.mark.filterwarnings("ignore:An output with one or more")
def test_a_tensor_that_torch_resizes_is_no_overrun(device):
    impls = {
        "out": lambda x: torch.neg(x, out=x.new_empty(1)),
        "resized": lambda x: x.new_empty(1).resize_(9).copy_(-x),
    }
    bench(impls, args=torch.randn(9, device=device)).assert_ok()


def test_memory_that_a_tensor_is_set_to_is_not_taken_for_new():
    held = torch.arange(16.0)

    def borrowing(x):
        x.new_empty(0).set_(held.untyped_storage(), 0, (4,))
        return -x

    bench({"borrowing": borrowing}, args=torch.randn(9)).assert_ok()
    assert held.untyped_storage().nbytes() == 64
    assert held.tolist() == list(range(16))


def test_an_expanded_result_is_checked_without_a_warning(recwarn):
    def expanded(x):
        return x.max().expand(3, 4)

    bench({"expanded": expanded}, args=torch.randn(9), reference=expanded).assert_ok()
    assert [str(warning.message) for warning in recwarn if "expanded" in str(warning.message)] == []
