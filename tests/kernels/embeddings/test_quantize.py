import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ops.embeddings import dequantize_rowwise, dequantize_tables, quantize_rowwise, quantize_tables
from ops.embeddings.quantize import bench, reference, torch_form
from tests.kernels.embeddings.support import assert_same, normal

FORMS = [(torch.float16, 8), (torch.float16, 4), (torch.float32, 2), (torch.bfloat16, 4)]
DIMS = st.integers(0, 70) | st.sampled_from([300, 304, 1281, 1500])


def assert_right(x, dims, bits):
    before = x.clone()
    packed = quantize_tables(x, dims, bits)
    assert_same(packed, reference.quantize(x, dims, bits))
    assert_same(
        dequantize_tables(packed, dims, bits, x.dtype), reference.restore(packed, dims, bits, x.dtype)
    )
    assert_same(x, before)
    return packed


@pytest.mark.parametrize(("dtype", "bits"), FORMS, ids=str)
@settings(max_examples=20)
@given(
    dims=st.lists(DIMS, max_size=4),
    whole_pieces=st.booleans(),
    rows=st.integers(0, 20),
    scale=st.sampled_from([1e-7, 1.0, 3000.0]),
    mean=st.sampled_from([0.0, 1000.3]),
    seed=st.integers(0, 2**31),
)
def test_matches_the_reference(dtype, bits, place, dims, whole_pieces, rows, scale, mean, seed):
    dims = [dim // 4 * 4 for dim in dims] if whole_pieces else dims
    x = normal(rows, sum(dims), dtype=torch.float32, device=place, seed=seed) * scale + mean
    assert_right(x.to(dtype) + 0, dims, bits)  # adding 0 leaves one sign of zero


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_a_dimension_of_300_works_at_every_width(bits, place):
    x, dims = normal(5, 900, dtype=torch.float32, device=place), [300] * 3
    packed = assert_right(x, dims, bits)
    assert bench.check_quantized(packed, x, dims, bits, packed=True)["max_error"] < 4 / (2**bits - 1)


def test_padding_is_zero_codes_and_dim_cuts_it_off(place):
    packed = quantize_rowwise(torch.tensor([[3.0, 0.0, 3.0]], device=place), 2)
    assert packed[0, :2].tolist() == [0b110011, 0]
    assert dequantize_rowwise(packed, 2).tolist() == [[3, 0, 3, 0, 0, 0, 0, 0]]
    assert dequantize_rowwise(packed, 2, dim=3).tolist() == [[3, 0, 3]]


@pytest.mark.parametrize("bits", [8, 4])
def test_nan_gets_code_zero_and_an_infinity_spoils_its_own_row_alone(bits, place):
    x = torch.tensor([[0, math.nan, 15, 15], [0, math.inf, 1, 2], [0, 15, 0, 15]], device=place).half()
    restored = dequantize_rowwise(quantize_rowwise(x, bits), bits, torch.float16)
    assert str(restored.tolist()) == str([[0.0, 0.0, 15.0, 15.0], [math.nan] * 4, [0.0, 15.0, 0.0, 15.0]])


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, 8:48],
        lambda x: x[:, 3:43],
        lambda x: x[::2, :40],
        lambda x: x[:, :80:2],
        lambda x: x[:40].t(),
        lambda x: torch._neg_view(x[:, :40]),
        lambda x: x[:1, :40].expand(3, 40),
    ],
)
def test_a_column_slice_or_any_other_view_is_right(view, bits, place):
    packed = assert_right(view(normal(41, 100, device=place)), [16, 24], bits)
    expected = dequantize_tables(packed, [16, 24], bits)
    for margin in (1, 4):
        wider = torch.nn.functional.pad(packed, (margin, 4))
        assert_same(dequantize_tables(wider[:, margin:-4], [16, 24], bits), expected)


def test_leading_dimensions_are_kept(place):
    for size in (2, 3):
        x = normal(size, 3, 8, device=place)
        packed = quantize_rowwise(x)
        assert_same(packed, quantize_rowwise(x.view(-1, 8)).view(size, 3, 16))
        assert dequantize_rowwise(packed, 8, torch.float16).shape == x.shape


@pytest.mark.parametrize("threads", [1, 3])
def test_a_large_input_is_right_on_any_number_of_threads(threads, device):
    before, dims = torch.get_num_threads(), [304, 7, 64, 5000]
    torch.set_num_threads(threads)
    try:
        assert_right(normal(301, sum(dims), device=device), dims, 4)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dims", [[16, 304], [16, 300]], ids=str)
def test_a_result_that_is_written_past_the_caches_is_right(dims, monkeypatch):
    monkeypatch.setattr("ops.embeddings.quantize.cpu.UNCACHED_BYTES", 0)
    for dtype in (torch.float16, torch.float32):
        assert_right(normal(500, sum(dims), dtype=dtype), dims, 8)


@pytest.mark.xdist_group("emulated_embeddings")
def test_many_tables_take_one_launch(launched):
    dims = [4, 8, 12] * 30
    dequantize_tables(quantize_tables(normal(2, sum(dims)), dims), dims)
    assert len(launched) == 2


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_the_torch_form_takes_mixed_and_padded_dimensions(bits, device):
    x, dims = normal(5, 31, device=device), [4, 7, 20]
    packed = reference.quantize(x, dims, bits)
    assert_same(torch_form.quantize(x, dims, bits), packed)
    torch.testing.assert_close(
        *(form.restore(packed, dims, bits, x.dtype) for form in (torch_form, reference))
    )


def test_the_benchmarks_check_refuses_a_wrong_code():
    x = normal(4, 16)
    packed = reference.quantize(x, [16], 4)
    packed[2, 3] ^= 2
    assert "value 6 of table 0 in row 2" in bench.check_quantized(packed, x, [16], 4, packed=True)
    assert "expected torch.uint8" in bench.check_quantized(packed[:, 1:], x, [16], 4, packed=True)


X, PACKED = torch.zeros(2, 8), torch.zeros(2, 16, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: quantize_rowwise(X.double()), TypeError, "x must be"),
        (lambda: quantize_rowwise(X.tolist()), TypeError, "x must be a tensor"),
        (lambda: quantize_rowwise(torch.nested.nested_tensor([X, X])), TypeError, "not a nested tensor"),
        (lambda: quantize_rowwise(X[0]), ValueError, "x must have two dimensions"),
        (lambda: quantize_rowwise(X.clone().requires_grad_()), ValueError, "x requires a gradient"),
        (lambda: quantize_rowwise(X, 3), ValueError, "bits must be 8 or 4 or 2"),
        (lambda: quantize_tables(X, [4, 3]), ValueError, "dims add up to 7"),
        (lambda: quantize_tables(X, [12, -4]), ValueError, "dims must be at least 0"),
        (lambda: quantize_tables(X, [4.5, 3.5]), TypeError, "dims must be an integer"),
        (lambda: quantize_tables(X, 8), TypeError, "dims must be a sequence"),
        (lambda: quantize_rowwise(X[:1].expand(2**31, 8)), ValueError, "under 2\\^31"),
        (lambda: dequantize_rowwise(X), TypeError, "packed must be"),
        (lambda: dequantize_rowwise(PACKED[:, :7]), ValueError, "packed has 7 bytes"),
        (lambda: dequantize_rowwise(PACKED[:, :7], 4), ValueError, "packed has 7 bytes"),
        (lambda: dequantize_rowwise(PACKED, dim=9), ValueError, "dim=9 needs 17"),
        (lambda: dequantize_rowwise(PACKED, dtype=torch.int32), ValueError, "dtype must be"),
        (lambda: dequantize_tables(PACKED, [4, 4]), ValueError, "these dims need 24"),
    ],
)
def test_a_wrong_argument_is_named(call, error, words):
    dequantize_rowwise(quantize_rowwise(X))  # a plan made for right arguments must not let wrong ones by
    with pytest.raises(error, match=words):
        call()
