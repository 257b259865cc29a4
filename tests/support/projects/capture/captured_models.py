"""Small steps for the tests of `capture`."""

import torch
from torch import nn
from torch.nn import functional

SECRET = 1234.5678


@torch.library.custom_op("captured_models::halve", mutates_args=())
def halve(x: torch.Tensor, times: int) -> torch.Tensor:
    return x / 2**times


class TinyRMSNorm(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(size)), 1e-5

    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight


class Gate(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.up, self.norm = nn.Linear(size, size), nn.BatchNorm1d(6)

    def forward(self, x, *, factor, state=None):
        return self.norm(self.up(x)) * factor


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.gate = nn.Embedding(50, 16), TinyRMSNorm(16), Gate(16)
        self.head = nn.Linear(16, 50, bias=False)
        with torch.no_grad():
            self.head.weight[7, 3] = SECRET

    def forward(self, tokens, state=None):
        x = self.gate(self.norm(self.norm(self.table(tokens))), factor=0.5, state=state)
        heads = x.view(4, 6, 2, 8).transpose(1, 2)
        causal = torch.ones(6, 6, dtype=torch.bool, device=x.device).tril()
        x = functional.scaled_dot_product_attention(heads, heads, heads, attn_mask=causal)
        return self.head(functional.dropout(x.transpose(1, 2).flatten(2), 0.1, self.training)) / SECRET**0.5


def training(device="cpu"):
    torch.manual_seed(0)
    model, tokens = Language().to(device), torch.randint(50, (4, 6), device=device)
    labels = tokens.masked_fill(tokens % 4 == 0, -100).flatten()
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        (loss := functional.cross_entropy(model(tokens).flatten(0, 1), labels)).backward()
        optimizer.step()
        step.losses.append(loss.item())

    step.model, step.tokens, step.losses = model, tokens, []
    return step


def served(device="cpu"):
    """Each kind of layer that the library has a kernel for, and a custom operator."""
    convolutions = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Conv2d(8, 8, 1))
    convolutions.to(device, memory_format=torch.channels_last)
    bags, linear = nn.EmbeddingBag(100, 128, mode="sum").to(device), nn.Linear(128, 64).to(device)
    indices, offsets = torch.randint(100, (40,), device=device), torch.tensor([0, 3, 3, 30], device=device)
    images = torch.randn(2, 8, 6, 6).to(device, memory_format=torch.channels_last)

    @torch.inference_mode()
    def step():
        return convolutions(images), halve(linear(bags(indices, offsets)), 2)

    return step


serve = served()


def fails():
    return torch.ones(2) + torch.ones(3)
