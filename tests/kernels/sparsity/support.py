import pytest
import torch

from ops.sparsity import reference, sparsify24, sparsify24_like
from ops.sparsity.mlp_bench import TOLERANCES
from tests.kernels.embeddings import support
from tests.kernels.embeddings.support import normal
from tests.support import ROOT

GOLDEN = ROOT / "tests" / "support" / "golden" / "sparsity"
HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32


def each_golden(kind):
    return pytest.mark.parametrize("file", sorted(GOLDEN.glob(f"{kind}_*.npz")), ids=lambda file: file.stem)


def load(file, device):
    stored = support.load(file, device)
    dtype = getattr(torch, stored["dtype"])
    given = {"x", "other", "pruned", "like_dense", "w1", "w2", "grad_y", "dense"}
    return {name: value.to(dtype) if name in given else value for name, value in stored.items()}


def mask_of(sparse):
    ones = torch.ones(sparse.shape, dtype=sparse.dtype, device=sparse.device)
    return sparsify24_like(ones, sparse, out_dense=True).bool()


def assert_near(got, want, dtype=None):
    assert got.shape == want.shape
    if want.numel():
        error = (got.detach().cpu().double() - want.detach().cpu().double()).abs().max()
        assert error <= TOLERANCES[dtype or got.dtype] * want.abs().max().item()


def both_ways(model, shape, dtype, device, algo=""):
    """Runs `model(sparsify, x, draw)` and its masked dense twin in float64, and compares all gradients."""
    outcomes = []
    for wide in (False, True):
        leaves = []

        def draw(*size, leaves=leaves, wide=wide):
            drawn = normal(*size, dtype=dtype, device=device, seed=len(leaves))
            leaves.append((drawn.double() if wide else drawn).requires_grad_())
            return leaves[-1]

        result = model(
            lambda x, w=wide: (reference.sparsify if w else sparsify24)(x, algo), draw(*shape), draw
        )
        upstream = normal(*result.shape, dtype=dtype, device=device, seed=9).to(result.dtype)
        outcomes.append([result.to_dense(), *torch.autograd.grad(result, leaves, upstream)])
    for got, want in zip(*outcomes, strict=True):
        assert (type(got), got.dtype) == (torch.Tensor, dtype)
        assert_near(got, want)
