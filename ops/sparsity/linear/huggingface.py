"""Has transformers' `save_pretrained` and `from_pretrained` take converted models, without importing it."""

import importlib
import sys

import wrapt
from torch import nn

from ops.sparsity.linear.weight import SparseWeight

_QUANTIZER = "ops.sparsity.linear.hf_quantizer"


def adopt(model: nn.Module) -> None:
    """Gives its quantiser to each of transformers' models within `model` that has a converted layer."""
    if "transformers.modeling_utils" in sys.modules:
        for module in model.modules():
            if hasattr(module, "save_pretrained") and any(
                isinstance(one, SparseWeight) for one in module.parameters()
            ):
                importlib.import_module(_QUANTIZER).adopt(module)


wrapt.register_post_import_hook(lambda _: importlib.import_module(_QUANTIZER), "transformers.modeling_utils")
