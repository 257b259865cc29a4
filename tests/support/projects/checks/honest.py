"""Right results, rounded in other places than torch rounds them."""

import torch


def split_matmul(a, b):
    return sum(x @ y for x, y in zip(a.chunk(4, 1), b.chunk(4, 0), strict=True))


def softmax(x, dim):
    e = (x - x.amax(dim, keepdim=True)).exp()
    return e / e.sum(dim, keepdim=True)


def layer_norm(x, weight, bias):
    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias)


def stepwise_layer_norm(x, weight, bias):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight + bias


def blockwise_sum(x):
    return x.view(-1, 1000).sum(1).sum()


def running_sum(x):
    """One term at a time, in float32."""
    return torch.tensor(x.cpu().to(torch.promote_types(x.dtype, torch.float32)).numpy().cumsum()[-1]).to(x)


def attention(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def stepwise_attention(q, k, v):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf).softmax(-1) @ v
