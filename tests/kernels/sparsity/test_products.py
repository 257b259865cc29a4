import ctypes

import pytest
import torch
from torch.nn import functional

from ops.backend.runtime import cusparselt
from ops.sparsity import cpu, product, tensor
from ops.sparsity.layout import compressed_length
from tests.kernels.sparsity.support import BFLOAT, FLOAT, HALF, both_ways

# Each takes a 2:4 matrix `s` of (m, k), and a function that draws dense tensors.
PRODUCTS = {
    "mm": lambda s, draw: torch.mm(s, draw(s.shape[1], 24)),
    "mm_column_major": lambda s, draw: s @ draw(5, s.shape[1]).t(),
    "mm_right": lambda s, draw: draw(24, s.shape[0]) @ s,
    "mm_transposed": lambda s, draw: s.t() @ draw(s.shape[0], 16),
    "mm_strided": lambda s, draw: draw(16, 2 * s.shape[1] + 1)[:, 1::2] @ s.T,
    "both_sparse": lambda s, draw: s @ s.mT,
    "vector": lambda s, draw: s @ draw(s.shape[1]),
    "batched_left": lambda s, draw: draw(2, 3, s.shape[0]) @ s,
    "batched_right": lambda s, draw: s @ draw(2, s.shape[1], 3),
    "addmm": lambda s, draw: torch.addmm(draw(s.shape[0]), draw(8, s.shape[1]), s.t()),
    "addmm_scaled": lambda s, draw: torch.addmm(draw(len(s), 8), s, draw(s.shape[1], 8), beta=2, alpha=0.5),
    "weight": lambda s, draw: functional.linear(draw(2, 8, s.shape[1]), s, draw(s.shape[0])),
    "weight_one_row": lambda s, draw: functional.linear(draw(s.shape[1]), s).relu_(),
    "weight_no_rows": lambda s, draw: functional.linear(draw(0, s.shape[1]), s, draw(s.shape[0])),
    "weight_bias_of_rows": lambda s, draw: functional.linear(draw(8, s.shape[1]), s, draw(8, s.shape[0])),
    "weight_bias_broadcast": lambda s, draw: functional.linear(draw(2, 3, s.shape[1]), s, draw(3, len(s))),
    "input": lambda s, draw: functional.linear(s, draw(40, s.shape[1]), bias=draw(40)),
}


def stand_in_plan(device, dtype, sizes, biased):
    """Does on the CPU what a plan of cuSPARSELt is asked to, and holds its callers to the same limits."""
    m, k, n, pitch = sizes[:4]
    assert (m % 64, k % 64, n % 8, pitch % 8) == (0, 0, 0, 0)

    def at(address, rows, cols, pitch, column_major=False):
        if column_major:
            return at(address, cols, rows, pitch).t()
        assert address % cusparselt.ALIGNMENT == 0 <= pitch - cols
        held = (ctypes.c_uint16 * ((rows - 1) * pitch + cols)).from_address(address)
        return torch.frombuffer(held, dtype=dtype).as_strided((rows, cols), (pitch, 1))

    def run(compressed, dense, result, bias):
        sparse, length = torch.empty(m, k, dtype=dtype), compressed_length(m, k)
        cpu.expand(at(compressed, 1, length, length), sparse)
        sums = sparse.float() @ at(dense, k, n, pitch, sizes.dense_column_major).float()
        at(result, m, n, n).copy_(sums + at(bias, m, 1, 1) if biased else sums)

    return run


@pytest.fixture(params=["cpu", "stand_in", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "stand_in":
        monkeypatch.setattr(cusparselt, "plan", stand_in_plan)
        monkeypatch.setattr(product, "abilities", lambda device: product.Abilities(None, True, True))
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((128, 64), HALF), ((37, 70), BFLOAT), ((8, 12), FLOAT)], ids=str
)
def test_products_and_their_gradients_match_the_masked_dense_twin(name, shape, dtype, device):
    both_ways(lambda sparsify, x, draw: PRODUCTS[name](sparsify(x), draw), shape, dtype, device)


@pytest.mark.parametrize("name", ["mm", "mm_transposed", "weight"])
def test_a_pattern_that_is_2_4_in_its_rows_alone_gives_right_products(name, device):
    product = PRODUCTS[name]
    both_ways(
        lambda sparsify, x, draw: product(sparsify(x), draw), (64, 64), HALF, device, "largest_notranspose"
    )


def test_a_sparse_gradient_stays_sparse_in_the_products_before_it(device, monkeypatch):
    def model(sparsify, x, draw):
        # Multiples of 1/4 sum exactly, so the twin's mask is the same.
        x, weight, bias = (
            one + (one.mul(4).round() / 4 - one).detach() for one in (x, draw(24, 8), draw(24))
        )
        return sparsify(functional.linear(x, weight, bias)) @ draw(24, 8)

    monkeypatch.setattr(tensor, "_dense_copy", None)
    both_ways(model, (12, 8), HALF, device)


def test_the_first_product_finds_out_what_the_library_does(monkeypatch):
    def tried(plan):
        monkeypatch.setattr(cusparselt, "plan", plan)
        return product._probe_abilities(torch.device("cpu"))

    def with_another_layout(*choices):
        return lambda compressed, dense, result, bias: ctypes.memset(result, 0, 2 * 256 * 16)

    monkeypatch.setattr(product, "cusparselt_compress", torch.clone)
    assert tried(stand_in_plan) == (None, True, True)
    assert tried(lambda *choices: stand_in_plan(*choices[:3], biased=False)) == (None, True, False)
    assert tried(with_another_layout).why_unused == "cuSPARSELt gave a wrong product"
