import pytest
import torch

from ops.embeddings import TableBatchedEmbeddingBag, all_to_one_device, merge_pooled_embeddings
from ops.embeddings.merge import transfer
from tests.kernels.embeddings.support import assert_same, normal

gpu, pooled = pytest.mark.gpu, pytest.mark.pooled
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
SPIN = 50_000_000  # cycles: far longer than the host takes to queue a merge
ROUTES = [
    (["cpu"] * 3, "cpu"),
    pytest.param(["cuda"] * 3, "cuda", marks=gpu),
    pytest.param(["cpu", "pinned", "cuda"], "cuda", marks=gpu),
    pytest.param(["cuda", "cpu", "cuda"], "cpu", marks=gpu),
    pytest.param(["cuda:0", "cuda:1", "cpu"], "cuda:0", marks=[gpu, two_gpus]),
    pytest.param(["cuda:0", "cuda:1", "cuda:0"], "cuda:1", marks=[gpu, two_gpus]),
]


def moved(tensor, where):
    return tensor.pin_memory() if where == "pinned" else tensor.to(where)


@pytest.mark.parametrize("cat_dim", [0, 1])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:6, :6].contiguous(),
        lambda x: x[:6, 1:7],
        lambda x: x[:6, :6].t(),
        lambda x: x[:1, :6].expand(6, 6),
    ],
)
@pytest.mark.parametrize(("sources", "target"), ROUTES)
def test_any_views_from_any_devices_land_side_by_side(sources, target, view, cat_dim):
    parts = [view(moved(normal(9, 9, seed=seed), where)) for seed, where in enumerate(sources)]
    merged = merge_pooled_embeddings(parts, 6, target, cat_dim)
    assert merged.device == torch.empty(0, device=target).device
    assert_same(merged, torch.cat([part.cpu() for part in parts], cat_dim))


@pytest.mark.parametrize(("rows", "widths"), [(0, [3, 4, 5]), (2, [0, 0, 0]), (2, [0, 3, 0])])
@pytest.mark.parametrize(("sources", "target"), ROUTES)
def test_empty_half_tensors_merge_to_a_half_tensor(sources, target, rows, widths):
    parts = [moved(normal(rows, width), where) for width, where in zip(widths, sources, strict=True)]
    assert_same(merge_pooled_embeddings(parts, rows, target), normal(rows, sum(widths)))


@pytest.mark.parametrize(("sources", "target"), ROUTES)
def test_all_to_one_copies_only_what_is_elsewhere(sources, target):
    given = [moved(normal(*size), where) for size, where in zip([(), (2, 3, 4), (5,)], sources, strict=True)]
    arrived, device = all_to_one_device(given, target), torch.empty(0, device=target).device
    assert [tensor.device for tensor in arrived] == [device] * 3
    assert [new is old for new, old in zip(arrived, given, strict=True)] == [
        old.device == device for old in given
    ]
    assert_same(arrived, given)


def test_one_source_is_still_copied(device):
    part = normal(2, 3, device=device)
    assert merge_pooled_embeddings([part], 2, device).data_ptr() != part.data_ptr()


@gpu
@pooled
@pytest.mark.parametrize("direct", [True, False], ids=["direct", "staged"])
@pytest.mark.parametrize("devices", [[0, 0, 0], pytest.param([1, 0, 1], marks=two_gpus)], ids=str)
def test_late_sources_and_a_busy_target_are_ordered_with_no_host_wait(devices, direct, monkeypatch):
    if not direct:
        monkeypatch.setattr(transfer, "_reaches", lambda source, target: False)
    values = [normal(64, 100, device=f"cuda:{index}", seed=seed) for seed, index in enumerate(devices)]
    parts, streams = (
        [torch.zeros_like(one) for one in values],
        [torch.cuda.Stream(index) for index in devices],
    )
    merge_pooled_embeddings(parts, 64, 0, streams=streams)
    for index in devices:
        torch.cuda.synchronize(index)

    # The target's stream has yet to write to the memory that the allocator will hand to the merge.
    recycled = torch.empty(64, 300, dtype=torch.float16, device=0)
    torch.cuda._sleep(2 * SPIN)
    recycled.fill_(7)
    del recycled
    for part, value, stream, spin in zip(parts, values, streams, (0, SPIN, 4 * SPIN), strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(spin)
            part.copy_(value)
    merged = merge_pooled_embeddings(parts, 64, 0, streams=streams).clone()

    assert not streams[-1].query()
    assert_same(merged, torch.cat([value.cpu() for value in values], 1))


@gpu
@pooled
def test_pinned_memory_is_not_reused_while_it_is_read():
    expected = normal(64, 100)
    parts = [expected.pin_memory(), expected.pin_memory()]
    merge_pooled_embeddings(parts, 64, "cuda").cpu()
    torch.cuda._sleep(20 * SPIN)
    merged = merge_pooled_embeddings(parts, 64, "cuda")
    del parts
    assert not torch.cuda.current_stream().query()
    reused = [torch.zeros_like(expected, pin_memory=True) for _ in range(2)]
    assert not any(tensor.any() for tensor in reused)
    assert_same(merged, expected.repeat(1, 2))


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16], ids=str)
@pytest.mark.parametrize("autocast", [torch.half, torch.bfloat16], ids=str)
def test_under_autocast_tables_and_their_merged_sums_keep_their_dtype(autocast, dtype):
    def merged():
        bags = TableBatchedEmbeddingBag.from_float([normal(10, 8)] * 2, "int4", output_dtype=dtype)
        return merge_pooled_embeddings([bags(torch.tensor([4, 7, 9]), torch.tensor([0, 2, 3]))] * 2, 1, "cpu")

    assert_same(torch.autocast("cpu", autocast)(merged)(), merged())


PART = torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: merge_pooled_embeddings([], 2, "cpu"), ValueError, "must not be empty"),
        (lambda: merge_pooled_embeddings(PART, 2, "cpu"), TypeError, "pooled_embeddings must be a list"),
        (lambda: merge_pooled_embeddings([PART, PART.half()], 2, "cpu"), TypeError, r"embeddings\[1\] is"),
        (
            lambda: merge_pooled_embeddings([PART, PART[0]], 2, "cpu"),
            ValueError,
            r"embeddings\[1\] has shape",
        ),
        (lambda: merge_pooled_embeddings([PART], 3, "cpu"), ValueError, "uncat_dim_size=3 rows"),
        (lambda: merge_pooled_embeddings([PART], 2, "cpu", 2), ValueError, "cat_dim"),
        (lambda: merge_pooled_embeddings([PART], 2, "cpu", -1), ValueError, "cat_dim"),
        (lambda: merge_pooled_embeddings([PART], 2.5, "cpu"), TypeError, "uncat_dim_size"),
        (lambda: merge_pooled_embeddings([PART, torch.zeros(0)], 2, "cpu"), ValueError, r"\[1\] has shape"),
        (lambda: merge_pooled_embeddings([PART.to_sparse()] * 2, 2, "cpu"), TypeError, "a dense tensor"),
        (lambda: merge_pooled_embeddings([PART, PART.to("meta")], 2, "cpu"), ValueError, "not on meta"),
        (lambda: merge_pooled_embeddings([PART], 2, "cuda:99"), ValueError, "target_device"),
        (lambda: merge_pooled_embeddings([PART], 2, "gpu"), ValueError, "target_device"),
        (lambda: merge_pooled_embeddings([PART], 2, "cpu", streams=[]), ValueError, "streams has 0"),
        (lambda: all_to_one_device([PART], "cpu", streams=[0]), ValueError, r"streams\[0\]"),
        (lambda: all_to_one_device([PART.to("meta")], "cpu"), ValueError, r"input_tensors\[0\]"),
        (lambda: all_to_one_device([PART.clone().requires_grad_()], "cpu"), ValueError, "gradient"),
    ],
)
def test_a_wrong_argument_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_source_on_the_target_that_requires_a_gradient_is_refused():
    with pytest.raises(ValueError, match=r"pooled_embeddings\[1\] requires a gradient"):
        merge_pooled_embeddings([torch.ones(2, 3), torch.ones(2, 3, requires_grad=True)], 2, "cpu")
