"""PTX's arithmetic on NumPy arrays. An instruction that is not here is a KeyError: add it."""

import ctypes
import ctypes.util
import functools

import numpy as np
import torch

KINDS = {
    f"{letter}{bits}": np.dtype(f"{name}{bits}")
    for letter, name in (("b", "uint"), ("u", "uint"), ("s", "int"), ("f", "float"))
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
}
_UNSIGNED = {size: KINDS[f"u{8 * size}"] for size in (1, 2, 4, 8)}

_libm_fma = ctypes.CFUNCTYPE(*[ctypes.c_double] * 4)(("fma", ctypes.CDLL(ctypes.util.find_library("m"))))
_COMPARISONS = {
    "eq": np.equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "ne": lambda a, b: (a < b) | (a > b), "nan": lambda a, b: (a != a) | (b != b),
}  # fmt: skip
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rpi": np.ceil, "rmi": np.floor}
_PLAIN = {
    "add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs, "min": np.fmin, "max": np.fmax,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "shl": lambda a, n: np.where(n < 8 * a.itemsize, a << n.astype(a.dtype), 0).astype(a.dtype),
    "shr": lambda a, n: a >> np.minimum(n, 8 * a.itemsize).astype(a.dtype),
    "ex2": np.exp2, "rem": np.fmod, "selp": lambda a, b, chosen: np.where(chosen, a, b),
    "cvta": lambda address: address,
}  # fmt: skip


def as_kind(bits, kind):
    """A copy, which later writes to the register leave alone."""
    if kind == "pred":
        return (bits & np.uint64(1)).astype(bool)
    dtype = KINDS[kind]
    return bits.astype(_UNSIGNED[dtype.itemsize]).view(dtype) if dtype.kind == "f" else bits.astype(dtype)


def as_bits(values):
    """Integers, to assign to a register. That extends signed ones, as PTX does."""
    return values.view(_UNSIGNED[values.itemsize]) if values.dtype.kind == "f" else values


@functools.cache
def operand_kinds(words):
    kind = {"bf16": "b16", "f16x2": "b32", "bf16x2": "b32"}.get(words[-1], words[-1])
    if words[:2] == ("cvt", "pack"):
        return "s32", "s32", "b32"
    if words[:2] == ("mad", "wide"):
        return kind, kind, _doubled(kind)
    special = {"selp": (kind, kind, "pred"), "shl": (kind, "u32"), "shr": (kind, "u32")}
    return special.get(words[0], (kind,) * 4)


def compute(words, *values):
    if words[1] == "NaN":
        return {"max": np.maximum, "min": np.minimum}[words[0]](*values)
    return _PLAIN[words[0]](*values) if words[0] in _PLAIN else globals()[f"_{words[0]}"](words, *values)


def _doubled(kind):
    return f"{kind[0]}{2 * int(kind[1:])}"


def _mul(words, a, b):
    if words[1] == "hi":
        return (a.astype(object) * b.astype(object) >> 8 * a.itemsize).astype(a.dtype)
    return a.astype(KINDS[_doubled(words[-1])]) * b if words[1] == "wide" else a * b


def _mad(words, a, b, c):
    return _mul(words, a, b) + c


def _fma(words, a, b, c):
    if words[-1].endswith("x2"):
        dtype = torch.bfloat16 if words[-1] == "bf16x2" else torch.float16
        a, b, c = (torch.from_numpy(one.view(np.int16)).view(dtype).double() for one in (a, b, c))
        result = (a * b + c).to(dtype)
        return result.view(torch.int16).masked_fill(result.isnan(), 0x7FFF).numpy().view(np.uint32)
    if a.dtype == np.float64:
        return np.vectorize(_libm_fma)(a, b, c)
    return (a.astype(np.float64) * b + c).astype(np.float32)


def _div(words, a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _rcp(words, a):
    is_rough = words[1] == "approx" and a.dtype == np.float64
    return ((1 / a).view(np.uint64) >> 32 << 32).view(np.float64) if is_rough else 1 / a


def _setp(words, a, b):
    if words[1].endswith("u"):
        return _COMPARISONS[words[1][:-1]](a, b) | _COMPARISONS["nan"](a, b)
    return _COMPARISONS[words[1]](a, b)


def _lop3(words, a, b, c, table):
    result = np.zeros_like(a)
    for row in range(8):
        if int(table[0]) >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _prmt(words, a, b, selector):
    picks = selector[:, None] >> np.arange(0, 16, 4, dtype=np.uint32) & 15
    picked = np.take_along_axis(np.stack([a, b], 1).view(np.uint8), picks & 7, 1)
    return np.where(picks & 8, (picked.view(np.int8) >> 7).view(np.uint8), picked).view(np.uint32)[:, 0]


def _bfi(words, field, base, start, length):
    mask = ((np.ones_like(base) << length) - 1) << start
    return base & ~mask | field << start & mask


def _bfe(words, a, start, length):
    return a << (8 * a.itemsize - start - length) >> (8 * a.itemsize - length)


def _cvt(words, *values):
    if words[1] == "pack":
        bits = int(words[3][1:])
        high, low = (value.clip(0, 2**bits - 1).astype(np.uint32) for value in values[:2])
        return values[2] << 2 * bits | high << bits | low
    target, value = words[-2], values[0]
    if target.endswith("x2"):
        high, low = (_cvt([*words[:-2], target[:-2], words[-1]], one).view(np.uint16) for one in values)
        return high.astype(np.uint32) << 16 | low
    if "satfinite" in words:
        largest = torch.finfo(torch.bfloat16 if target == "bf16" else torch.float16).max
        value = value.clip(-largest, largest)
    if target == "bf16":
        return torch.from_numpy(value.copy()).bfloat16().view(torch.int16).numpy().view(np.uint16)
    if words[1] in _ROUNDINGS and target[0] != "f":
        limits = np.iinfo(KINDS[target])
        lost = limits.min if value.dtype == np.float64 else 0  # what NaN becomes
        value = np.nan_to_num(_ROUNDINGS[words[1]](value.astype(np.float64)), nan=lost).clip(
            limits.min, limits.max
        )
    return value.astype(KINDS[target])
