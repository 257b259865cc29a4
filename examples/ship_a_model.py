"""Prunes a Hugging Face model from a text and saves it. Another process then loads it and generates.

python examples/ship_a_model.py prune HuggingFaceTB/SmolLM2-135M-Instruct README.md small_model
python examples/ship_a_model.py generate small_model "The capital of France is"
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ops import sparsity  # this also teaches transformers to load converted models

BATCHES, TOKENS = 16, 512
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def prune(name: str, text_file: str, folder: str) -> None:
    """The text should be like what the model will be given."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(DEVICE)
    tokens = tokenizer(Path(text_file).read_text(encoding="utf-8"), return_tensors="pt").input_ids
    sparsity.sparsify_(model, sparsity.Int4SemiSparseConfig(), calibration=tokens.split(TOKENS, 1)[:BATCHES])
    print(sparsity.summary(model))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def generate(folder: str, prompt: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)
    tokens = model.generate(**tokenizer(prompt, return_tensors="pt").to(DEVICE), max_new_tokens=20)
    print(tokenizer.decode(tokens[0]))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["prune", name, text_file, folder]:
            prune(name, text_file, folder)
        case ["generate", folder, prompt]:
            generate(folder, prompt)
        case _:
            sys.exit(__doc__)
