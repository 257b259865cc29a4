import torch
from torch.utils._pytree import tree_leaves

from tests.kernels.embeddings.support import assert_same, normal


def outcome(function, args):
    """The results, and then the gradients of the arguments that require one."""
    results = [one.to_dense() for one in tree_leaves(function(*args))]
    recorded = [one for one in results if one.requires_grad]
    leaves = [one for one in tree_leaves(args) if getattr(one, "requires_grad", False)]
    upstream = [normal(*one.shape, dtype=one.dtype, device=one.device, seed=9).round() for one in recorded]
    gradients = torch.autograd.grad(recorded, leaves, upstream) if recorded else ()
    return results, [one.to_dense() for one in gradients]


def assert_compiles(function, *calls, backend="aot_eager", same=assert_same, **options):
    """One graph must serve all the calls, with the eager results, their strides, and the gradients."""
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=backend, **options)
    for args in calls:
        with torch._dynamo.config.patch(error_on_recompile=True):
            results, gradients = outcome(compiled, args)
        wanted, wanted_gradients = outcome(function, args)
        for got, want in zip((*results, *gradients), (*wanted, *wanted_gradients), strict=True):
            assert got.device == want.device
            same(got, want)
        assert list(map(strides, results)) == list(map(strides, wanted))


def strides(tensor):
    return [
        step for step, side in zip(tensor.stride(), tensor.shape, strict=True) if side > 1 and tensor.numel()
    ]


def assert_registered_rightly(operator, *args):
    """Its schema tells what it changes, and its fake kernel the real one's sizes, strides and devices."""
    tests = "test_schema", "test_faketensor", "test_autograd_registration"
    assert set(torch.library.opcheck(operator, args, test_utils=tests).values()) == {"SUCCESS"}
