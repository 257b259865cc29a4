import pytest
import torch
from torch._functorch import config as autograd
from torch._inductor import config as inductor


@pytest.fixture(autouse=True)
def fresh_compiler():
    """A graph from the caches on disk would hide a change to an operator's fake kernel or its gradients."""
    torch.compiler.reset()
    with inductor.patch(fx_graph_cache=False), autograd.patch(enable_autograd_cache=False):
        yield
    torch.compiler.reset()
