"""Functions for each key of an op's file. Those that assert do so about what the runner gives them."""

import torch


def described(matrix, ids, mask, broadcast, positive, shifted, pair, scale, width):
    assert (matrix.shape, matrix.stride()) == ((6, 50), (1, 8))
    assert (ids.dtype, int(ids.min()), int(ids.max())) == (torch.int32, 2, 5)
    assert (mask.dtype, broadcast.stride()) == (torch.bool, (0, 1))
    assert positive.min() >= 3
    assert positive.max() <= 4
    assert abs(float(shifted.mean()) - 100) < 1
    assert (type(pair), len(pair), scale, width) == (list, 2, 0.5, 50)
    return matrix * scale + broadcast, {"ids": ids + 1, "count": int(mask.sum())}


def nested_inputs(case):
    assert (case.op, case.variant, case.shape["cols"], case.shape.rows) == ("contract", "function", 50, 6)
    values = torch.randn(case.shape.cols, dtype=case.dtype, device=case.device)
    ragged = torch.randn(5 + case.seed % 7, dtype=case.dtype, device=case.device)
    return {"values": values, "parts": [ragged, None]}, "label"


def nested(tree, label):
    return tree["values"] * len(label) + tree["parts"][0].sum()


def scaled(x, factor, block=None, threads=None):
    return x * factor


def packed(case, x, factor):
    doubled = x * factor
    return lambda: doubled.clone()


def takes_arguments(case, x):
    return scaled


def halve_(x):
    x.mul_(0.5)


def halve_and_return(x):
    return x.mul_(0.5)


def forgets_to_halve(x):
    pass


def within_one(got, want, args):
    return bool((got - want).abs().max() <= 1 and len(args) == 1)


def off_by_half(x, factor):
    return x * factor + 0.5


def tripled(x, factor):
    return x * 3


def bytes_moved(case):
    return 1000 * case.shape.rows


def metrics(case):
    return {"cells": case.shape.rows * case.shape.cols, "block": case.params.get("block")}


def never(case):
    return f"not for {case.shape.rows} rows"


def threads_used(x, threads):
    assert torch.get_num_threads() == threads
    return x + 1
