import numpy as np
import torch

from ops.embeddings.bags import bench
from ops.embeddings.bags.layout import Table
from tests.support import ROOT

GOLDEN = ROOT / "tests" / "support" / "golden" / "embeddings"


def golden(prefix):
    return sorted(GOLDEN.glob(f"{prefix}*.npz"))


def load(file, device="cpu"):
    def value(array):
        if not array.ndim or array.dtype.kind == "U":
            return array.tolist()
        tensor = torch.from_numpy(array.view(np.int16) if array.dtype == np.uint16 else array)
        return (tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor).to(device)

    return {name: value(array) for name, array in np.load(file, allow_pickle=False).items()}


def numbered(stored, prefix):
    return [
        stored[f"{prefix}_{number}"]
        for number in range(sum(name.startswith(f"{prefix}_") for name in stored))
    ]


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, check_device=False)


def normal(*size, dtype=torch.float16, device="cpu", seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def bags(dims, kinds, batch=3, length=4, rows=20, device="cpu", seed=0):
    """The module's tables, dims and weight types, and then ragged indices and their offsets."""
    random = torch.Generator().manual_seed(seed)
    kinds = [kinds] * len(dims) if isinstance(kinds, str) else kinds
    tables = [
        bench.draw_table(Table.of(rows, dim, kind), random).to(device)
        for dim, kind in zip(dims, kinds, strict=True)
    ]
    indices, offsets = bench.draw_bags(
        bench.bag_lengths(len(dims) * batch, length, True, random), rows, 0, random
    )
    return (tables, dims, kinds), (indices.to(device), offsets.to(device))
