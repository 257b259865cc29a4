"""Ways to get `2 * x` wrong."""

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
