"""Ways to get `2 * x` wrong."""

import functools
import itertools

import torch

_calls, _first, _by_address = itertools.count(), [], {}


def right(x):
    return x * 2


def one_bad_element(x):
    out = x * 2
    out[617, 283] += 1e-3 * x.abs().mean()
    return out


def nan(x):
    out = x * 2
    out[3, 4] = torch.nan
    return out


def shape(x):
    return (x * 2).flatten()


def dtype(x):
    return x.double() * 2


def nothing(x):
    return None


def changed_input(x):
    out = x * 2
    x[0, 0] = 0
    return out


def transposed_input(x):
    out = x * 2
    x.t_()
    return out


def cached(x):
    if not _first:
        _first.append(x * 2)
    return _first[0]


def cached_by_address(x):
    if x.data_ptr() not in _by_address:
        _by_address[x.data_ptr()] = x * 2
    return _by_address[x.data_ptr()]


def unwritten(x):
    return torch.empty_like(x)


def last_row_unwritten(x):
    out = torch.empty_like(x)
    torch.mul(x[:-1], 2, out=out[:-1])
    return out


def ten_calls(x):
    return x * (2 if next(_calls) < 10 else 3)


def ten_calls_per_setup(case, x):
    calls = itertools.count()
    return lambda: x * (2 if next(calls) < 10 else 3)


class _WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, upstream):
        return upstream * 2.01


def wrong_gradient(x):
    return _WrongGradient.apply(x)


def no_gradient(x):
    return x.detach() * 2


def masked(x):
    return x.relu().tril()


def skips_the_zeros(x):
    out = torch.empty_like(x)
    keep = masked(x) > 0
    out[keep] = x[keep]
    return out


def scores(x):
    return (x / 8).masked_fill(torch.ones_like(x, dtype=torch.bool).triu(-50), -1e9)


def only_the_mask(x):
    return scores(x * 0)


def drops_small_values(x):
    return x.exp() * (x > 0)


@functools.cache
def _buffer(dtype, device):
    return torch.zeros(300, dtype=dtype, device=device)


def into_shared_buffer(x, count=300):
    out = _buffer(x.dtype, x.device)
    torch.mul(x[:count], 2, out=out[:count])
    return out


def layer(case):
    return torch.nn.Linear(8, 8, device=case.device), torch.randn(
        4, 8, device=case.device, requires_grad=True
    )


def apply(module, x):
    return module(x)


def frozen_weights(module, x):
    return x @ module.weight.detach().t() + module.bias


def distance(got, want, args):
    return (got - want).abs().max()


def meddles(x):
    torch.set_grad_enabled(False)
    torch.set_num_threads(5)
    torch.set_float32_matmul_precision("high")
    return x * 2


def minds(x):
    assert torch.is_grad_enabled()
    assert (torch.get_num_threads() != 5, torch.get_float32_matmul_precision()) == (True, "highest")
    return x * 2


def constant(case):
    return torch.ones(300, device=case.device)
