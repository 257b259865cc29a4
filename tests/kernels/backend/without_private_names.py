"""Imports `torch_private` from a torch that lacks each name that has a substitute.

The names come back afterwards, because torch itself needs them: a newer torch would have renamed its own
uses too. To run any test this way, pass `-p tests.kernels.backend.without_private_names` to pytest.
"""

import contextlib
import importlib

import torch
from torch._subclasses import fake_tensor, functional_tensor
from torch.autograd import forward_ad

NAMES = {
    torch: ["_cslt_compress"],
    torch._C: [
        "_cuda_getDevice",
        "_cuda_getCurrentRawStream",
        "_current_autograd_node",
        "_is_tracing",
        "_len_torch_dispatch_stack",
        "DisableTorchFunctionSubclass",
    ],
    torch._C._dynamo.guards: ["TensorGuards", "_empty_strided_cpu", "_empty_strided_cuda"],
    fake_tensor: ["FakeTensor"],
    functional_tensor: ["FunctionalTensor"],
    forward_ad: ["_current_level"],
}


@contextlib.contextmanager
def private_names_removed():
    present = [(owner, name) for owner, names in NAMES.items() for name in names if name in vars(owner)]
    removed = [(owner, name, vars(owner).pop(name)) for owner, name in present]
    try:
        yield
    finally:
        for owner, name, value in removed:
            setattr(owner, name, value)


def pytest_load_initial_conftests():
    with private_names_removed():
        importlib.import_module("ops.backend.runtime.torch_private")


def pytest_terminal_summary(terminalreporter):
    if not isinstance(importlib.import_module("ops.backend.runtime.torch_private").TRACED, frozenset):
        terminalreporter.write_line("torch's private names are removed")
