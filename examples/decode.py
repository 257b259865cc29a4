"""The functions of `op=decode`, which times a converted Llama of random weights beside its dense form."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import whole_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

HEAD_SIZE, QUERIES_PER_KEY, CACHED_TOKENS = 128, 4, 128


def inputs(case: Any) -> tuple[Tensor, nn.Module]:
    """One token's embedding, and the dense model."""
    shape, heads = case.shape, case.shape.hidden // HEAD_SIZE
    config = LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_hidden_layers=shape.layers,
        num_attention_heads=heads,
        num_key_value_heads=max(heads // QUERIES_PER_KEY, 1),
    )
    with case.device:
        model = AutoModelForCausalLM.from_config(config, dtype=case.dtype)
    return torch.randn(1, 1, shape.hidden).to(case.device, case.dtype), model.eval().requires_grad_(False)


def dense(case: Any, x: Tensor, model: nn.Module, config: str, work: str) -> Callable[[], Tensor]:
    return WORK[work](x, model)


def sparse(case: Any, x: Tensor, model: nn.Module, config: str, work: str) -> Callable[[], Tensor]:
    return WORK[work](x, whole_model.convert(model, config))


def unpruned(x: Tensor, model: nn.Module, config: str, work: str) -> Tensor:
    return WORK[work](x, model)()


def pruned_twin(x: Tensor, model: nn.Module, config: str, work: str) -> Tensor:
    return WORK[work](x, whole_model.twin_of(model, config))()


def _generate(x: Tensor, model: Any) -> Callable[[], Tensor]:
    """Eight tokens. They are forced, since random weights leave the likeliest one to the last bit."""
    forced = (torch.arange(model.config.vocab_size, device=x.device) == 7).float()[None]
    generate = functools.partial(
        model.generate,
        max_new_tokens=8,
        logits_processor=[lambda tokens, scores: forced],
        output_logits=True,
        return_dict_in_generate=True,
        pad_token_id=0,
    )
    return lambda: torch.cat(generate(inputs_embeds=x).logits).to(x.dtype)


def _step(x: Tensor, model: Any) -> Callable[[], Tensor]:
    cache = StaticCache(model.config, CACHED_TOKENS)

    def step() -> Tensor:
        cache.reset()
        logits: Tensor = model(inputs_embeds=x, past_key_values=cache).logits
        return logits

    return step


def _linear_layers(x: Tensor, model: Any) -> Callable[[], Tensor]:
    """Those of one step, without the head. Each gets the token, repeated to its width."""
    layers = [one for one in model.model.modules() if isinstance(one, nn.Linear)]
    repeats = -(-max(layer.in_features for layer in layers) // x.shape[-1])

    def multiply() -> Tensor:
        wide = x[0].repeat(1, repeats)
        return torch.cat([layer(wide[:, : layer.in_features]) for layer in layers], 1)

    return multiply


WORK = {"generate": _generate, "step": _step, "linear": _linear_layers}
