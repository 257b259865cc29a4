"""Steps of a small Llama and of ConvNeXt-T with random weights, for `python -m runner capture steps.NAME`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers

from ops.depthwise import convert_

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH = 32 if DEVICE == "cuda" else 2

Made = tuple[Any, dict[str, Any]]  # a model, and the arguments of a training step


def llama() -> Made:
    config = transformers.LlamaConfig(
        vocab_size=8192, hidden_size=512, intermediate_size=1408, num_hidden_layers=4, num_attention_heads=8
    )
    tokens = torch.randint(config.vocab_size, (BATCH, 128), device=DEVICE)
    model = transformers.LlamaForCausalLM(config).to(DEVICE)
    return model, {"input_ids": tokens, "labels": tokens, "use_cache": False}


def convnext() -> Made:
    model = transformers.ConvNextForImageClassification(transformers.ConvNextConfig(num_labels=1000))
    images, labels = torch.randn(BATCH, 3, 224, 224), torch.randint(1000, (BATCH,))
    return model.to(DEVICE), {"pixel_values": images.to(DEVICE), "labels": labels.to(DEVICE)}


def converted_convnext() -> Made:
    model, batch = convnext()
    return convert_(model), batch


def step(make: Callable[[], Made], training: bool) -> Callable[[], torch.Tensor]:
    """The model is made at the first call."""

    @functools.cache
    def made() -> tuple[Any, dict[str, Any], torch.optim.Optimizer]:
        model, batch = make()
        return model.train(training), batch, torch.optim.AdamW(model.parameters(), lr=1e-5)

    def train() -> torch.Tensor:
        model, batch, optimizer = made()
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        optimizer.step()
        return loss.detach()

    @torch.inference_mode()
    def infer() -> torch.Tensor:
        model, batch, _ = made()
        return model(**batch | {"labels": None}).logits

    return train if training else infer


llama_inference, llama_training = step(llama, False), step(llama, True)
convnext_inference, convnext_training = step(convnext, False), step(convnext, True)
