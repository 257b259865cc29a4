import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from ops.sparsity import reference, selection, sparsify24, sparsify24_like, sparsify24_ste
from tests.kernels.embeddings.support import assert_same, normal
from tests.kernels.sparsity.support import BFLOAT, FLOAT, HALF, mask_of

SIDES = st.sampled_from([1, 3, 4, 8, 37, 64, 72, 132])
LAYOUTS = st.sampled_from(
    [
        lambda x: x,
        lambda x: x.t().contiguous().t(),
        lambda x: functional.pad(x, (0, 8))[:, :-8],
        lambda x: functional.pad(x, (1, 7))[:, 1:-7],
        lambda x: x.repeat_interleave(2, 1)[:, ::2],
    ]
)


def awkward(rows, cols, dtype, device, seed):
    """Half of its elements come from a few values, so ties are common."""
    tiny = torch.finfo(dtype).tiny
    few = torch.tensor([0.0, -0.0, 1, -1, tiny / 2, -tiny / 4, math.inf, -math.inf, math.nan, -math.nan])
    picks = torch.randint(2 * len(few), (rows, cols), generator=torch.Generator().manual_seed(seed))
    x = few[picks % len(few)].to(dtype).where(picks < len(few), normal(rows, cols, dtype=dtype, seed=seed))
    return x.to(device)


@pytest.mark.parametrize("count", [4, 16])
def test_the_network_sorts_every_sequence_of_zeros_and_ones(count):
    bits = torch.arange(2**count) >> torch.arange(count)[:, None] & 1
    for first, second in selection._network(count):
        bits[first], bits[second] = bits[first] | bits[second], bits[first] & bits[second]
    assert (bits.diff(dim=0) <= 0).all()


@pytest.mark.parametrize(
    ("dtype", "algo"),
    [(HALF, ""), (HALF, "causal1122"), (HALF, "largest_abs_notranspose"), (BFLOAT, ""), (FLOAT, "")],
    ids=str,
)
@settings(max_examples=8)
@given(rows=SIDES, cols=SIDES, laid_out=LAYOUTS, seed=st.integers(0, 2**31))
def test_any_matrix_matches_the_reference_in_both_directions(dtype, algo, place, rows, cols, laid_out, seed):
    x = laid_out(awkward(rows, cols, dtype, place, seed))
    before, sparse, kept = x.clone(), sparsify24(x, algo), reference.mask(x.cpu(), algo)
    assert_same(mask_of(sparse), kept)
    assert_same(sparse.to_dense(), x.cpu().where(kept, 0))
    assert_same(sparse.t().to_dense(), x.cpu().where(kept, 0).t())
    assert_same(x, before)


@pytest.mark.parametrize("dtype", [HALF, BFLOAT], ids=str)
def test_ties_and_special_values_in_whole_blocks_match_the_reference(dtype, place):
    x = awkward(132, 72, dtype, place, 0)
    assert_same(mask_of(sparsify24(x)), reference.mask(x.cpu()))


@settings(max_examples=12)
@given(rows=SIDES, cols=SIDES, laid_out=LAYOUTS, flipped=st.booleans())
def test_a_pattern_or_its_transpose_applies_to_any_layout(place, rows, cols, laid_out, flipped):
    ranked = normal(rows, cols, device=place)
    pattern, kept = sparsify24(ranked), reference.mask(ranked)
    if flipped:
        pattern, kept = pattern.t(), kept.t()
    x = laid_out(awkward(*kept.shape, HALF, place, 1))
    dense, sparse = sparsify24_like(x, pattern, out_dense=True), sparsify24_like(x, pattern)
    assert dense.is_contiguous()
    for got in (dense, sparse.to_dense(), sparse.t().to_dense().t()):
        assert_same(got, x.where(kept, 0))


@pytest.mark.parametrize("flipped", [False, True])
def test_a_column_major_matrix_of_whole_words_gets_its_mask(place, flipped):
    ranked, x = normal(136, 72, device=place), normal(72, 136, device=place, seed=1).t()
    pattern, kept = sparsify24(ranked), reference.mask(ranked)
    if flipped:
        pattern, kept, x = pattern.t(), kept.t(), x.contiguous().t()
    assert_same(sparsify24_like(x, pattern, backend="dense"), x.where(kept, 0))


@pytest.mark.parametrize("cols", [72, 70])
@pytest.mark.parametrize("factors", [(1, 1), (0.25, -3), (0, 2), (-0.0, 0.5)], ids=str)
def test_the_straight_through_gradient_is_scaled_by_the_mask(place, cols, factors):
    x, upstream = normal(12, cols, device=place).requires_grad_(), awkward(12, cols, HALF, place, 2)
    sparsify24_ste(x, bw_mul0=factors[0], bw_mul1=factors[1]).backward(upstream)
    pruned = upstream * factors[0] if factors[0] else 0
    assert_same(x.grad, (upstream * factors[1]).where(reference.mask(x), pruned))


@pytest.mark.parametrize("dtype", [HALF, BFLOAT], ids=str)
def test_gelu_and_its_gradient_are_right_to_a_rounding(dtype, place):
    x = (3 * normal(68, 70, dtype=dtype, device=place)).requires_grad_()
    x.data[0, ::8] = torch.tensor([0, 1e-4, 9, 17, 300, 6e4, 1, 2, 3])
    x.data[4:8, :8] = torch.tensor([-5, -5, -8, -8, -20, -20, -6e4, -6e4])
    upstream, wide = normal(68, 70, dtype=dtype, device=place, seed=1), x.detach().double().requires_grad_()
    got, want = sparsify24(x, gelu=True), functional.gelu(wide.where(reference.mask(x), 0))
    got.backward(upstream)
    want.backward(upstream.double())
    for result, right in ((got.to_dense(), want), (got.t().to_dense().t(), want), (x.grad, wide.grad)):
        torch.testing.assert_close(result.double(), right, rtol=torch.finfo(dtype).eps, atol=2e-6)


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (0, 0)], ids=str)
def test_an_empty_matrix_works(shape, device):
    sparse = sparsify24(normal(*shape, device=device))
    assert sparse.to_dense().shape == mask_of(sparse).shape == shape
    assert_same(sparse @ normal(shape[1], 3, device=device), torch.zeros(shape[0], 3, dtype=HALF))


def test_the_transpose_is_made_only_once_something_needs_it(place):
    x = normal(72, 136, device=place)
    with torch.no_grad():
        late = sparsify24(x)
    assert len(late.matrix.forms) == 1
    early = sparsify24(x).t().matrix.compressed()
    assert_same(late.t().matrix.compressed().view(torch.int16), early.view(torch.int16))


def test_the_cpu_result_does_not_depend_on_the_thread_count():
    x, before = normal(700, 520), torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            sparse = sparsify24(x)
            assert_same(sparse.t().to_dense().t(), reference.sparsify(x))
            assert_same(mask_of(sparse), reference.mask(x))
    finally:
        torch.set_num_threads(before)
