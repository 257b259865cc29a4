import copy
import io
import warnings

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ops.sparsity import (
    Sparse24Tensor,
    reference,
    sparse24_largest_mask_2d,
    sparsify24,
    sparsify24_like,
    sparsify24_ste,
)
from tests.kernels.embeddings.support import assert_same, normal
from tests.kernels.sparsity.support import BFLOAT, FLOAT, HALF, assert_near, both_ways

POINTWISE = {
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda s: functional.gelu(s, approximate="tanh"),
    "silu": functional.silu,
    "scalar": lambda s: 0.5 * s,
    "square": lambda s: s * s,
    "dense": lambda s: s * normal(*s.shape, device=s.device, seed=5).to(s.dtype),
    "sum": lambda s: s + functional.silu(s),
    "transposed": lambda s: functional.gelu(s.t()).t(),
}


@pytest.mark.parametrize("name", POINTWISE)
@pytest.mark.parametrize("dtype", [HALF, FLOAT], ids=str)
def test_activations_stay_sparse_and_give_the_right_gradients(name, dtype, device):
    assert isinstance(POINTWISE[name](sparsify24(normal(8, 8, dtype=dtype, device=device))), Sparse24Tensor)
    both_ways(lambda sparsify, x, draw: POINTWISE[name](sparsify(x)), (20, 72), dtype, device)


@pytest.mark.parametrize("twice", [False, True])
def test_a_sparse_gradient_flows_through_the_layer_before(device, twice):
    def model(sparsify, x, draw):
        # With 16 small terms in float32, the twin's mask is the same.
        hidden = functional.linear(x, draw(24, 16), draw(24))
        return sparsify(hidden) @ draw(24, 8) + (hidden[:, :8] if twice else 0)

    both_ways(model, (12, 16), FLOAT, device)


@pytest.mark.parametrize("gradient", ["24sparse", "24dense", "ste"])
@pytest.mark.parametrize("like", [False, True])
def test_each_gradient_mode_gives_its_own_kind(gradient, like, device):
    leaf, upstream = normal(16, 24, device=device).requires_grad_(), normal(16, 24, device=device, seed=1)
    x = leaf + 0
    sparse = sparsify24_like(x, sparsify24(x), gradient) if like else sparsify24(x, gradient=gradient)
    [got] = torch.autograd.grad(sparse, x, upstream)
    assert isinstance(got, Sparse24Tensor) == (gradient == "24sparse")
    assert_same(got.to_dense(), upstream if gradient == "ste" else upstream.where(reference.mask(x), 0))


def test_a_sparse_gradient_of_another_pattern_is_masked_again(device):
    x, other = normal(16, 24, device=device).requires_grad_(), normal(16, 24, device=device, seed=1)
    sparsify24_like(sparsify24(x + 0) * 1, sparsify24(other)).to_dense().sum().backward()
    assert_same(x.grad.to_dense().bool(), reference.mask(x) & reference.mask(other))


def test_a_leaf_gets_a_dense_gradient_that_accumulates(device):
    x = normal(16, 24, device=device).requires_grad_()
    for _ in range(2):
        sparsify24(x).to_dense().sum().backward()
    assert type(x.grad) is torch.Tensor
    assert_same(x.grad, 2 * reference.mask(x).half())


# Each sends a sparse gradient to a leaf, or to an operation that has no sparse form.
SPARSE_GRADIENTS = {
    "scaled_leaf": lambda sparsify, x, draw: sparsify(2 * x),
    "transposed_leaf": lambda sparsify, x, draw: sparsify(x.t()),
    "leading_dimensions": lambda sparsify, x, draw: sparsify((2 * x.view(2, 8, 24)).flatten(0, 1)),
    "joined": lambda sparsify, x, draw: sparsify(torch.cat([x, x[:4]])),
    "gate": lambda sparsify, x, draw: sparsify(x) * draw(16, 24) * draw(16, 24).sigmoid(),
    "two_patterns": lambda sparsify, x, draw: sparsify(h := 2 * x).to_dense() + sparsify(h.t()).t(),
    "checkpoint": lambda sparsify, x, draw: checkpoint(
        lambda x: functional.gelu(sparsify(2 * x)), x, use_reentrant=False
    ),
}


@pytest.mark.parametrize("name", SPARSE_GRADIENTS)
def test_a_sparse_gradient_turns_dense_where_it_must(name, device):
    x = normal(16, 24, device=device).requires_grad_()
    grads = []
    for sparsify in (sparsify24, reference.sparsify):
        x.grad, other = None, normal(16, 24, device=device, seed=1).requires_grad_()
        for _ in range(2):
            SPARSE_GRADIENTS[name](sparsify, x, lambda *size, other=other: other).to_dense().sum().backward()
            assert {type(x.grad), type(other.grad)} <= {torch.Tensor, type(None)}
        grads.append(x.grad if other.grad is None else torch.cat([x.grad, other.grad]))
    assert_near(*grads)


@pytest.mark.parametrize("gelu", [False, True])
def test_a_gradient_can_be_differentiated_again(gelu, place):
    def penalty(activate, x):
        y = activate(2 * x).to_dense()
        [slope] = torch.autograd.grad(y.sum() if gelu else y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum() + x.sum(), x)[0]

    x, after = normal(16, 24, device=place).requires_grad_(), functional.gelu if gelu else torch.clone
    got = penalty(lambda x: sparsify24(x, gelu=gelu), x)
    assert_near(got, penalty(lambda x: after(reference.sparsify(x)), x.double()))


def test_inference_mode_and_autocast_work(device):
    x, weight = (
        normal(3, 8, 24, dtype=FLOAT, device=device),
        normal(16, 24, dtype=FLOAT, device=device, seed=1),
    )
    want = functional.linear(x, reference.sparsify(weight))
    with torch.inference_mode():
        assert_near(functional.linear(x, sparsify24(weight)), want)
        assert_near(x @ sparsify24(weight).T.reshape(24, 16), want)
    with torch.autocast(device.type, BFLOAT):
        got = functional.linear(x, sparsify24(weight.requires_grad_()))
    assert got.dtype == BFLOAT
    assert_near(got, want)
    got.sum().backward()
    assert_near(weight.grad, x.sum((0, 1)).where(reference.mask(weight), 0), BFLOAT)


def test_a_compiled_caller_gets_the_same(device):
    def layer(x, weight):
        sparse = functional.gelu(sparsify24(weight))
        return functional.linear(x, sparse) * 2 + torch.mm(x, sparse.t()) + x @ sparse.to_dense().t()

    x, weight = normal(8, 24, device=device), normal(16, 24, device=device, seed=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Dynamo")  # which it says on entering the kernels' callers
        assert_same(torch.compile(layer, backend="eager")(x, weight), layer(x, weight))


def test_copies_and_moves_keep_the_values(device):
    x, file = normal(16, 24, device=device), io.BytesIO()
    sparse = sparsify24(x).t()
    torch.save(sparse, file)
    file.seek(0)
    for other in (
        sparse.clone(),
        sparse.cpu(),
        sparse.float(),
        copy.deepcopy(sparse),
        torch.load(file, weights_only=False),
    ):
        assert isinstance(other, Sparse24Tensor)
        assert_same(other.to_dense().half(), reference.sparsify(x).t())
    assert sparsify24(sparse) is sparse
    assert repr(sparse) == f"Sparse24Tensor(shape=[24, 16], dtype=torch.float16, device='{x.device}')"


def test_assigning_data_replaces_the_values(device):
    x, layer = normal(8, 12, device=device), torch.nn.Linear(12, 8, bias=False)
    layer.weight = torch.nn.Parameter(sparsify24(x))
    layer.weight.data = sparsify24(-x)
    assert_near(layer.float()(x.float()), x.float() @ reference.sparsify(-x).float().t())


X = normal(8, 12)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: sparsify24(X[0, 0]), ValueError, "x must have rows and columns"),
        (lambda: sparsify24(X.double()), TypeError, "x must be torch.float16 or"),
        (lambda: sparse24_largest_mask_2d([[1.0]]), TypeError, "x must be a tensor"),
        (lambda: sparsify24(X, "best"), ValueError, "algo must be"),
        (lambda: sparsify24(X, gradient="dense"), ValueError, "gradient must be"),
        (lambda: sparsify24(X, backend="triton"), ValueError, "backend must be"),
        (lambda: sparsify24_ste(X, bw_mul0="a"), TypeError, "bw_mul0"),
        (lambda: sparsify24_like(X, X), ValueError, "pattern must be a Sparse24Tensor"),
        (lambda: sparsify24_like(X.t(), sparsify24(X)), ValueError, r"\[12, 8\], but pattern has \[8, 12\]"),
        (lambda: sparsify24(X) @ X, ValueError, r"\[8, 12\] and \[8, 12\] cannot be multiplied"),
        (lambda: sparsify24(X) @ X.t().float(), ValueError, "the other matrix torch.float32"),
        (lambda: sparsify24(X) + sparsify24(X), ValueError, "different patterns"),
        (lambda: sparsify24(X) * X.expand(2, 8, 12), ValueError, "does not broadcast"),
        (lambda: sparsify24(X).transpose(0, 3), IndexError, "no dimensions 0 and 3"),
        (lambda: sparsify24(X).permute(1, 1), ValueError, "dims must name each"),
        (lambda: sparsify24(X) @ X[0, 0], ValueError, "with a scalar"),
        (lambda: torch.matmul(input=sparsify24(X), other=X.t(), out=X), NotImplementedError, "no out"),
        (lambda: setattr(sparsify24(X), "data", X), TypeError, "must be a Sparse24Tensor"),
        (lambda: sparsify24(X).exp(), NotImplementedError, "aten.exp.default: call .to_dense"),
        (lambda: sparsify24(X).view(-1), NotImplementedError, "cannot take the shape"),
        (lambda: sparsify24(X).add_(X), NotImplementedError, "in place"),
    ],
)
def test_a_mistake_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
