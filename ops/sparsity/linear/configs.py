"""What `sparsify_` can make of a layer."""

from dataclasses import dataclass, field

from ops.backend.runtime.checks import integer, real


@dataclass(frozen=True)
class SemiSparseWeightConfig:
    """Compresses a weight that is already 2:4, or that calibration prunes to 2:4."""


@dataclass(frozen=True)
class BlockSparseWeightConfig:
    """Keeps the square blocks that are not all zeros, after pruning the share `sparsity` of them."""

    blocksize: int = 64
    sparsity: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        integer("blocksize", self.blocksize, 1)
        if self.sparsity is not None and not 0 <= real("sparsity", self.sparsity) <= 1:
            raise ValueError(f"sparsity must be from 0 to 1, not {self.sparsity}")


@dataclass(frozen=True)
class Int8SemiSparseConfig:
    """Prunes to 2:4, and quantises each row of the weight, and of every input, to 8 bits."""


@dataclass(frozen=True)
class Int4SemiSparseConfig:
    """Prunes to 2:4, and quantises each `group_size` inputs of a weight's row to 4 bits."""

    group_size: int = 128

    def __post_init__(self) -> None:
        if integer("group_size", self.group_size, 4) % 4:
            raise ValueError(f"group_size must be a multiple of 4, not {self.group_size}")


semi_sparse_weight, block_sparse_weight = SemiSparseWeightConfig, BlockSparseWeightConfig

KINDS = {
    SemiSparseWeightConfig: "semi",
    BlockSparseWeightConfig: "block",
    Int8SemiSparseConfig: "int8",
    Int4SemiSparseConfig: "int4",
}


def form_of(config: object) -> tuple[str, int, float | None]:
    """The kind, the size as in `Stored`, and the share of blocks to prune."""
    kind = next(KINDS[one] for one in type(config).__mro__ if one in KINDS)
    size = getattr(config, {"block": "blocksize", "int4": "group_size"}.get(kind, ""), 0)
    return kind, int(size), getattr(config, "sparsity", None)
