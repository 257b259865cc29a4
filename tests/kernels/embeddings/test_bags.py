import copy
import io
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ops.embeddings import TableBatchedEmbeddingBag as Bag
from ops.embeddings import dequantize_rowwise, quantize_rowwise
from ops.embeddings.bags import bench, reference, torch_form
from ops.embeddings.bags.layout import WEIGHT_BITS
from ops.embeddings.quantize import reference as quantize_reference
from tests.kernels.embeddings.support import assert_same, bags, normal

KINDS = list(WEIGHT_BITS)
pytestmark = pytest.mark.filterwarnings("ignore:.*out of bounds:RuntimeWarning")


def assert_right(described, request, weights=None, pooling="sum", mode="warning"):
    module = Bag(*described, pooling, torch.float32, mode)
    before = [tensor.clone() for tensor in request]
    result = module(*request, weights)
    exact = reference.pooled(*described, *request, weights, pooling)
    verdict = bench.check_sums(result, exact, torch.float32, bench.SUM_ERROR)
    assert not isinstance(verdict, str), verdict
    assert_same(list(request), before)
    return module, result


@settings(max_examples=25)
@given(
    tables=st.lists(
        st.tuples(st.integers(1, 20) | st.just(75), st.sampled_from(KINDS)), min_size=1, max_size=4
    ),
    batch=st.integers(0, 30),
    length=st.sampled_from([0, 2, 9]),
    weighted=st.booleans(),
    pooling=st.sampled_from(["sum", "mean"]),
    seed=st.integers(0, 2**31),
)
def test_matches_the_reference(place, tables, batch, length, weighted, pooling, seed):
    dims, kinds = [4 * pieces for pieces, _ in tables], [kind for _, kind in tables]
    described, (indices, offsets) = bags(dims, kinds, batch, length, device=place, seed=seed)
    indices[::5] = -1
    weights = normal(len(indices), dtype=torch.float32, device=place, seed=seed) if weighted else None
    _, result = assert_right(described, (indices, offsets), weights, pooling)
    plain = torch_form.pooled(*described, indices, offsets, weights, pooling, torch.float32, 8)
    torch.testing.assert_close(plain, result, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("dims", "kinds", "weighted", "pooling"),
    [([128, 20], "int4", False, "sum"), ([12, 2000], ["int8", "fp16"], True, "mean")],
)
def test_long_bags_are_right_and_give_the_same_bits_each_time(place, dims, kinds, weighted, pooling):
    described, (indices, offsets) = bags(dims, kinds, batch=4, length=200, device=place)
    offsets[1:3] = torch.tensor([0, 3])  # which leaves some parts empty
    indices[::7], indices[1::50] = -1, 99
    weights = normal(len(indices), dtype=torch.float32, device=place) if weighted else None
    module, result = assert_right(described, (indices, offsets), weights, pooling)
    assert module.bounds_check_warning.item() == len(indices[1::50])
    assert_same(module(indices, offsets, weights), result)
    if not weighted:
        quantised = Bag(*described, pooling, torch.uint8)(indices, offsets)
        assert_same(quantised, quantize_reference.quantize(result, dims, 8))


def test_odd_dimensions_and_rows_wider_than_a_block(place):
    assert_right(*bags([1, 7, 301, 8200, 4099], ["int4", "int8", "int4", "int4", "fp16"], 2, 2, device=place))


@pytest.mark.parametrize(
    ("dtype", "bits", "dims"),
    [
        (torch.float16, 8, [300, 64, 4]),
        (torch.bfloat16, 8, [300, 7]),
        (torch.uint8, 8, [300, 64, 4]),
        (torch.uint8, 4, [300, 7, 1]),
        (torch.uint8, 8, [8200, 4]),
    ],
    ids=str,
)
def test_every_output_is_the_float_result_narrowed_or_quantised(dtype, bits, dims, place):
    described, request = bags(dims, "int4", batch=27 if max(dims) < 1000 else 2, device=place)
    _, floats = assert_right(described, request, pooling="mean")
    expected = quantize_reference.quantize(floats, dims, bits) if dtype == torch.uint8 else floats.to(dtype)
    assert_same(Bag(*described, "mean", dtype, output_bits=bits)(*request), expected)


def test_a_pruned_index_skips_its_weight_and_still_counts_in_the_mean(place):
    table = torch.tensor([[math.nan] * 4, [1, 2, 3, 4]], device=place).view(torch.uint8)
    module = Bag([table], [4], ["fp32"], "mean", torch.float32)
    indices, offsets = (torch.tensor(values, device=place).int() for values in ([-1, 1, -1], [0, 2, 2, 3]))
    result = module(indices, offsets, torch.tensor([math.nan, 4, math.inf], device=place))
    assert result.tolist() == [[2, 4, 6, 8], [0] * 4, [0] * 4]


def test_one_module_takes_calls_with_and_without_weights(place):
    described, request = bags([8], "int4", device=place)
    module, plain = assert_right(described, request)
    assert_same(module(*request, torch.full([len(request[0])], 2.0, device=place)), 2 * plain)
    assert_same(module(*request), plain)


def test_a_wrong_offset_of_an_empty_batch_is_counted(place):
    described, (indices, offsets) = bags([8], "int4", device=place)
    assert assert_right(described, (indices, offsets[:1].clone()))[0].bounds_check_warning.item() == 1


def test_fatal_judges_each_threads_call_by_itself(device):
    described, (indices, offsets) = bags([8], "int4", batch=200, device=device)
    module, _ = assert_right(described, (indices, offsets), mode="fatal")

    def refused(shift):
        try:
            module(indices + shift, offsets)
        except IndexError:
            return True
        return False

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(refused, [0, 20] * 300)) == [False, True] * 300


def test_a_compiled_caller_gets_the_same(device):
    described, request = bags([300, 8], "int4", device=device)
    module = Bag(*described, output_dtype=torch.float32)
    compiled = torch.compile(lambda *request: module(*request) + 1, backend="eager")
    for _ in range(3):
        assert_same(compiled(*request), module(*request) + 1)


def test_no_indices_at_all_give_zeros(place):
    described, request = bags([8, 12], "int4", length=0, device=place)
    assert not request[0].numel()
    assert_same(assert_right(described, request, pooling="mean")[1], torch.zeros(3, 20))


def test_int64_and_strided_indices_work_and_are_not_cut_to_32_bits(place):
    described, (indices, offsets) = bags([8], "int4", device=place)
    indices = indices.long()
    indices[:2] = torch.tensor([2**32 + 1, -(2**63)])
    module, _ = assert_right(described, (indices.repeat_interleave(2)[::2], offsets.long()))
    assert module.bounds_check_warning.item() == 2


@settings(max_examples=20)
@given(
    batch=st.sampled_from([1, 2, 70]),
    faults=st.lists(
        st.tuples(st.sampled_from([0, 1, -1, -2]) | st.integers(0, 69), st.integers(-9, 160)), max_size=3
    ),
    mode=st.sampled_from(["warning", "ignore"]),
)
def test_bad_offsets_and_indices_are_repaired_and_counted_as_fbgemm_would(place, batch, faults, mode):
    described, (indices, offsets) = bags([8], "int4", batch, length=2, device=place)
    indices[::7], indices[1::7] = 20, -2
    for at, value in faults:
        offsets[at % len(offsets)] = value
    module, _ = assert_right(described, (indices, offsets), mode=mode)

    repaired, warnings = reference.repaired(offsets.tolist(), len(indices))
    used = indices[repaired[0] :]
    assert module.bounds_check_warning.item() == (warnings + ((used < -1) | (used > 19)).sum()) * (
        mode == "warning"
    )
    module(*bags([8], "int4", device=place)[1])
    assert module.bounds_check_warning.item() == 0


def test_a_high_offset_is_carried_through_many_bags(place):
    described, (indices, _) = bags([4], "int4", device=place)
    offsets = torch.zeros(33_000, dtype=torch.int32, device=place)
    offsets[[5, 20_000, -1]] = torch.tensor([2, 5, len(indices)], dtype=torch.int32, device=place)
    module, _ = assert_right(described, (indices, offsets))
    assert module.bounds_check_warning.item() == 33_000 - 8


def test_with_no_check_nothing_is_read_out_of_bounds(place):
    described, (indices, offsets) = bags([8, 8], "int4", device=place)
    indices[:3] = torch.tensor([2**31 - 1, -(2**31), 20])
    offsets[[0, 3, -1]] = torch.tensor([-(2**31), 2**31 - 1, 10**6], dtype=torch.int32, device=place)
    assert Bag(*described, "sum", torch.float32, "none")(indices, offsets).isfinite().all()


def test_fatal_names_what_is_out_of_bounds(place):
    described, (indices, offsets) = bags([8, 8], "int4", device=place)
    module, _ = assert_right(described, (indices, offsets), mode="fatal")
    with pytest.raises(IndexError, match=r"offsets\[6\] is"):
        module(indices[:-1], offsets)
    indices[-1] = 20
    with pytest.raises(IndexError, match=rf"indices\[{len(indices) - 1}\] is 20, but table 1 has 20 rows"):
        module(indices, offsets)


@pytest.mark.parametrize("threads", [1, 3])
def test_many_long_bags_are_right_on_any_number_of_threads(threads, device):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_right(*bags([304, 64, 16], ["int4", "fp16", "int2"], 500, 25, 3000, device))
    finally:
        torch.set_num_threads(before)


@pytest.mark.xdist_group("emulated_embeddings")
def test_tables_of_one_type_and_like_width_share_a_launch(launched):
    assert_right(*bags([300, 304, 400] * 10, "int4", batch=1), mode="none")
    assert len(launched) == 1


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "fp8"])
def test_float_weights_come_back_within_half_a_step(kind, device):
    weights = torch.nn.Parameter(normal(6, 13, dtype=torch.float32, device=device))
    module = Bag.from_float([weights], kind, output_dtype=torch.float32)
    every = torch.arange(7, dtype=torch.int32, device=device)
    span = weights.amax(1, keepdim=True) - weights.amin(1, keepdim=True)
    assert (
        (module(every[:-1], every) - weights).abs() <= span / (2 ** WEIGHT_BITS[kind] - 1) / 2 + 2e-3
    ).all()


def test_the_module_survives_moving_copying_and_a_state_dict(device):
    described, request = bags([8, 300], ["fp16", "int4"])
    module, expected = assert_right(described, request)
    assert_same(module.tables, described[0])
    stored = io.BytesIO()
    torch.save(module.state_dict(), stored)
    stored.seek(0)
    other = Bag(*bags([8, 300], ["fp16", "int4"], seed=1)[0], output_dtype=torch.float32).to(device)
    other.load_state_dict(torch.load(stored, weights_only=True))

    for one in (other, copy.deepcopy(module).to(device).half()):
        assert_same(one(*(tensor.to(device) for tensor in request)), expected)
    assert "2 tables of fp16/int4, 308 columns" in repr(other)


def test_a_module_that_was_on_the_meta_device_saves_a_state_that_loads():
    module = Bag.from_float([normal(1, 5).t()], "fp16")
    emptied = copy.deepcopy(module).to("meta").to_empty(device="cpu")
    assert_same(emptied.state_dict()["specs"], module.state_dict()["specs"])


def test_another_modules_state_of_the_same_size_is_refused_and_nothing_changes():
    ours, theirs = (Bag(*bags([8], kind)[0]) for kind in ("int4", "int8"))
    before = ours.weights.clone()
    assert before.shape == theirs.weights.shape
    with pytest.raises(RuntimeError, match="rows, dims and bits"):
        ours.load_state_dict(theirs.state_dict())
    assert_same(ours.weights, before)


def test_the_benchmarks_check_refuses_one_missing_row():
    described, (indices, offsets) = bags([8], "int4")
    exact = reference.pooled(*described, indices, offsets)
    indices[0] = -1
    wrong = reference.pooled(*described, indices, offsets).half()
    assert "expected" in bench.check_sums(wrong, exact, torch.float16, bench.HALF_WEIGHTS_ERROR)


(TABLES, DIMS, TYPES), (INDICES, OFFSETS) = bags([8, 8], "int4")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: Bag([], [], []), ValueError, "tables must not be empty"),
        (lambda: Bag(TABLES, [8], TYPES), ValueError, "dims has 1 entries"),
        (lambda: Bag(TABLES, 8, TYPES), TypeError, "dims must be a sequence"),
        (lambda: Bag(TABLES, [8, 0], TYPES), ValueError, r"dims\[1\]"),
        (lambda: Bag(TABLES, [8, 10], TYPES), ValueError, r"tables\[1\] has 8 bytes.*need 9"),
        (lambda: Bag([TABLES[0], TABLES[1][:0]], DIMS, TYPES), ValueError, r"tables\[1\] must be a matrix"),
        (lambda: Bag([TABLES[0].float()], [8], "int4"), TypeError, r"tables\[0\]"),
        (lambda: Bag(TABLES, DIMS, ["int4"]), ValueError, "weight_types has 1"),
        (lambda: Bag(TABLES, DIMS, "int3"), ValueError, "weight_types must be"),
        (lambda: Bag(TABLES, DIMS, TYPES, "max"), ValueError, "pooling"),
        (lambda: Bag(TABLES, DIMS, TYPES, output_dtype=torch.int8), ValueError, "output_dtype"),
        (lambda: Bag(TABLES, DIMS, TYPES, bounds_check="loud"), ValueError, "bounds_check"),
        (lambda: Bag(TABLES, DIMS, TYPES, output_bits=4), ValueError, "output_bits=4 needs"),
        (lambda: Bag.from_float([torch.full([2, 4], 1e6)], "int8"), ValueError, r"weights\[0\].*too large"),
        (lambda: Bag(TABLES, DIMS, TYPES)(INDICES.float(), OFFSETS), TypeError, "indices"),
        (lambda: Bag(TABLES, DIMS, TYPES)(INDICES[None], OFFSETS), ValueError, "indices must have one"),
        (lambda: Bag(TABLES, DIMS, TYPES)(INDICES.to("meta"), OFFSETS), ValueError, "indices is on meta"),
        (lambda: Bag(TABLES, DIMS, TYPES)(INDICES, OFFSETS[1:]), ValueError, "offsets must have 2 \\* batch"),
        (lambda: Bag(TABLES, DIMS, TYPES)(INDICES, OFFSETS[:0]), ValueError, "offsets must have"),
        (lambda: Bag(TABLES, DIMS, TYPES)(INDICES, OFFSETS, torch.ones(1)), ValueError, "per_sample_weights"),
        (lambda: Bag(TABLES, DIMS, TYPES)(INDICES, OFFSETS, INDICES.half()), TypeError, "per_sample_weights"),
    ],
)
def test_a_wrong_argument_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_the_bytes_of_quantize_rowwise_are_refused_as_a_table_and_the_advice_works(bits):
    packed, kind = quantize_rowwise(normal(30, 64), bits), f"int{bits}"
    with pytest.raises(ValueError, match=r"quantize_rowwise.*from_float"):
        Bag([packed], [64], kind)
    module = Bag.from_float([restored := dequantize_rowwise(packed, bits, dim=64)], kind)
    torch.testing.assert_close(
        module(torch.arange(30), torch.arange(31)).float(), restored, atol=0.02, rtol=0
    )
