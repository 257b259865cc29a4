import pytest
import torch

from ops.sparsity import mlp, reference, sparse24_largest_mask_2d, sparsify24, sparsify24_like
from tests.kernels.embeddings.support import assert_same
from tests.kernels.sparsity.support import HALF, assert_near, each_golden, load, mask_of


@each_golden("tile")
def test_masks_and_values_match_torchs_reference(file, place):
    stored = load(file, place)
    sparse = sparsify24(stored["x"], stored["algo"])
    assert_same(mask_of(sparse), stored["mask"])
    assert_same(reference.mask(stored["x"], stored["algo"]), stored["mask"])
    assert_same(sparse.to_dense(), stored["pruned"])
    assert_same(sparse.t().to_dense(), stored["pruned"].t())
    assert_same(sparsify24_like(stored["other"], sparse, out_dense=True), stored["like_dense"])
    assert_same(sparsify24_like(stored["other"], sparse).to_dense(), stored["like_dense"])


@each_golden("xformers")
def test_masks_match_xformers_where_nothing_ties(file, place):
    stored = load(file, place)
    x = stored.pop("x")
    untied = reference.tiles(x.abs()).sort(1).values.diff(dim=1).ne(0).all(1)
    masks = {"mask_2d": sparse24_largest_mask_2d(x).bool()} | {
        f"mask_{algo}": mask_of(sparsify24(x, algo))
        for algo in ("largest_values_greedy", "largest_abs_values_greedy", "causal1122")
    }
    assert untied.float().mean() > 0.9
    for name, mask in masks.items():
        assert_same(reference.tiles(mask)[untied], reference.tiles(stored[name])[untied])


@each_golden("cusparselt")
def test_the_compressed_bytes_are_cusparselts(file, place):
    stored = load(file, place)
    sparse = sparsify24(stored["dense"], "largest_abs_notranspose")
    assert_same(sparse.matrix.compressed().view(torch.uint8), stored["compressed"])


@each_golden("mlp")
def test_the_mlps_and_their_gradients_match_float64(file, place, monkeypatch):
    monkeypatch.setattr(mlp, "BY_MAGNITUDE", "")  # xformers' recipe ranks weights by their signed values
    stored = load(file, place)
    x, w1, w2 = (stored[name].requires_grad_() for name in ("x", "w1", "w2"))
    for name in [stored["variant"], *["dense_mask"] * (stored["variant"] == "act24")]:
        got = getattr(mlp, name)(x, mlp.Layer(w1, None), mlp.Layer(w2, None), stored["grad_y"])
        assert_near(got["y"], stored["y"])
        for leaf in ("x", "w1", "w2"):
            assert_near(got[f"the gradient of {leaf}"], stored[f"grad_{leaf}"])


@pytest.mark.parametrize(
    ("algo", "masks"),
    [
        ("", [0x56A9, 0x8563, 0x9C63, 0xCC33]),
        ("causal1122", [0x5621, 0xC521, 0xA611, 0x6611]),
        ("largest_notranspose", [0x36A9, 0xC563, 0x9633, 0x3333]),
    ],
)
def test_known_tiles_and_the_lower_index_wins_a_tie(algo, masks, place):
    tiles = [
        [5, -9, 1, 3, 2, 8, -7, 4, -6, 7, 6, 0.5, 9, -1, -2, -3],
        [16, 15, 1, 2, 3, 14, 13, 4, 12, 5, 11, 6, 7, 8, 9, 10],
        [1, 1, 0, 0, 1, 1, 1, 0, 0, 1, 1, 1, 2, 0, 0, 1],
        [0.0, -0.0, -0.0, 0.0] * 4,
    ]
    x = torch.tensor(tiles, dtype=HALF, device=place).view(4, 4, 4).transpose(0, 1).reshape(4, 16)
    bits = reference.tiles(mask_of(sparsify24(x, algo))).cpu().long() << torch.arange(16)
    assert [hex(mask) for mask in bits.sum(1).tolist()] == [hex(mask) for mask in masks]
