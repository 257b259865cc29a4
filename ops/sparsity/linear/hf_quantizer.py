"""The quantiser `opsweep` of transformers. A checkpoint holds each converted weight as `packing` makes it."""

from typing import Any

import torch
import wrapt
from torch import Tensor, nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ops.backend.runtime.torch_private import parameters_of
from ops.sparsity.linear import layers, packing
from ops.sparsity.linear.weight import SparseWeight

METHOD = "opsweep"


@register_quantization_config(METHOD)
class SparseConfig(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, format_version: int = packing.FORMAT_VERSION, weights: Any = (), **_: Any) -> None:
        """`weights` names the converted ones, without the base model's prefix."""
        packing.require_known(format_version)
        self.quant_method, self.format_version, self.weights = METHOD, format_version, list(weights)


@register_quantizer(METHOD)
class SparseQuantizer(HfQuantizer):  # type: ignore[misc]
    requires_calibration = True  # it loads what `sparsify_` has converted, and converts nothing
    is_trainable = is_compileable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def get_state_dict_and_metadata(
        self, model: Any, *_: Any, **__: Any
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        state = model.state_dict()
        converted = {
            name: packing.packed(one) for name, one in state.items() if isinstance(one, SparseWeight)
        }
        model.config.quantization_config = SparseConfig(weights=[_within(model, name) for name in converted])
        return state | converted, {}

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        """Such a tensor's shape is not held against the parameter's."""
        return _within(model, param_name) in self.quantization_config.weights

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        named = model.named_parameters(remove_duplicate=False)
        self._shapes = {name: one.shape for name, one in named if self.param_needs_quantization(model, name)}
        for name in self._shapes:
            model.all_tied_weights_keys.pop(name, None)  # a converted head has a weight of its own
            layer = model.get_submodule(name.rpartition(".")[0])
            layer.weight = nn.Parameter(torch.empty(0, dtype=torch.uint8, device="meta"), requires_grad=False)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        model.is_quantized = False  # which would refuse `half` and `float`
        for name, shape in self._shapes.items():
            layer = model.get_submodule(name.rpartition(".")[0])
            try:
                weight = packing.unpacked(layer.weight.data, layer.weight.device)
                layers.require_fit(weight, shape, layer, "weight")
            except ValueError as error:
                raise ValueError(f"cannot load '{name}': {error}") from None
            layers.install([layer], weight.to(model.dtype).stored)  # type: ignore[attr-defined]


@wrapt.patch_function_wrapper("transformers.modeling_utils", "PreTrainedModel.save_pretrained")
def _saved(save: Any, model: Any, args: Any, kwargs: Any) -> Any:
    """Saving asks the model for its quantiser. Its layers may have been converted or replaced in any way."""
    if any(isinstance(one, SparseWeight) for one in model.parameters()):
        model.hf_quantizer = getattr(model, "hf_quantizer", None) or SparseQuantizer(SparseConfig())
    elif dict(getattr(model.config, "quantization_config", None) or {}).get("quant_method") == METHOD:
        del model.config.quantization_config
        model.hf_quantizer = None
    return save(*args, **kwargs)


@wrapt.patch_function_wrapper("transformers.modeling_utils", "PreTrainedModel.tie_weights")
def _tied(tie: Any, model: Any, args: Any, kwargs: Any) -> Any:
    """Tying would replace a converted head, and fit its bias to the length of a packed weight."""
    is_loading = isinstance(getattr(model.config, "quantization_config", None), SparseConfig)
    own = {
        layer: weight
        for layer in model.modules()
        if isinstance(layer, nn.Linear) and (weight := parameters_of(layer).get("weight")) is not None
        if isinstance(weight, SparseWeight) or (is_loading and weight.dtype == torch.uint8)
    }
    try:
        for layer in own:
            layer.weight = nn.Parameter(torch.empty(layer.out_features, layer.in_features, device="meta"))
        return tie(*args, **kwargs)
    finally:
        for layer, weight in own.items():
            layer.weight = weight


def _within(model: Any, name: str) -> str:
    return name.removeprefix(f"{model.base_model_prefix}.")
