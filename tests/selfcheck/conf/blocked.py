import functools
import itertools
import statistics
import timeit

import numba
import torch


@numba.njit(fastmath=True)
def _product(a, b, out, rows, cols, depth):
    n = len(a)
    for top in range(0, n, rows):
        for left in range(0, n, cols):
            for first in range(0, n, depth):
                for i in range(top, min(top + rows, n)):
                    for k in range(first, min(first + depth, n)):
                        for j in range(left, min(left + cols, n)):
                            out[i, j] += a[i, k] * b[k, j]


def product(a, b, rows, cols, depth):
    out = torch.zeros_like(a)
    _product(a.numpy(), b.numpy(), out.numpy(), rows, cols, depth)
    return out


def plain_loop(n, params, calls):
    """The times of each config, as a user would take them by hand."""
    a, b = torch.randn(n, n), torch.randn(n, n)
    return {
        str(list(values)): statistics.median(
            timeit.repeat(functools.partial(product, a, b, *values), number=1, repeat=calls)
        )
        for values in itertools.product(*params.values())
    }
