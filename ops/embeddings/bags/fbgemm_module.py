"""Reads the tables and the settings of one of FBGEMM's inference modules."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ops.embeddings.bags.layout import HEADER_BYTES


def as_arguments(module: Any) -> dict[str, Any]:
    """Those of our constructor."""
    if not hasattr(module, "index_remappings_array"):
        raise TypeError(
            f"module must be an IntNBitTableBatchedEmbeddingBagsCodegen, not a {type(module).__name__}. "
            "For a training module, use from_float(module.split_embedding_weights(), ...)"
        )
    from fbgemm_gpu.split_embedding_configs import SparseType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, PoolingMode

    if not module.weight_initialized:
        raise ValueError("the module has no weights yet")
    if module.scale_bias_size_in_bytes != HEADER_BYTES:
        raise ValueError(
            f"a row's scale and bias must be float16, not {module.scale_bias_size_in_bytes} bytes"
        )
    parts = (
        (codes,) if header is None else (header, codes) for codes, header in module.split_embedding_weights()
    )
    fp8 = {"fp8_exponent_bits": module.fp8_exponent_bits, "fp8_exponent_bias": module.fp8_exponent_bias}
    return {
        "tables": [torch.cat(one, 1).to(module.current_device) for one in parts],
        "dims": [spec[2] for spec in module.embedding_specs],
        "weight_types": [spec[3] for spec in module.embedding_specs],
        "pooling": PoolingMode(module.pooling_mode),
        "output_dtype": SparseType.from_int(module.output_dtype),
        "bounds_check": BoundsCheckMode(module.bounds_check_mode_int),
        "feature_table_map": module.feature_table_map,
        "index_remapping": _remappings(module),
    } | (fp8 if module.fp8_exponent_bits > 0 else {})


def _remappings(module: Any) -> list[Tensor | None]:
    """FBGEMM keeps one for each feature, and we keep one for each table."""
    features = module.feature_table_map
    if not (each := _of_features(module)):
        return [None] * len(module.embedding_specs)
    if len(each) != len(features):
        raise ValueError(
            f"the module has {len(each)} index remappings, and needs {len(features)}: one for each feature"
        )
    for table, own in zip(features, each, strict=True):
        if not torch.equal(own, each[features.index(table)]):
            raise ValueError(
                f"the features of table {table} have different index remappings: use a table for each"
            )
    return [
        own if len(own := each[features.index(table)]) else None
        for table in range(len(module.embedding_specs))
    ]


def _of_features(module: Any) -> list[Tensor]:
    """Empty where a feature has none. A hash table is asked for every index."""
    if module.index_remappings_array.numel():
        return list(
            module.index_remappings_array.split(module.index_remappings_array_offsets.diff().tolist())
        )
    if module.index_remapping_hash_table_cpu is None and not module.index_remapping_hash_table.numel():
        return []
    sizes, like = module.original_rows_per_table.tolist(), module.index_remapping_hash_table
    indices = torch.cat([torch.arange(size, dtype=like.dtype, device=like.device) for size in sizes])
    offsets = indices.new_tensor([0, *itertools.accumulate(sizes)])
    if module.index_remapping_hash_table_cpu is not None:
        return list(module.index_remapping_hash_table_cpu.lookup(indices, offsets).split(sizes))
    found = torch.ops.fbgemm.pruned_hashmap_lookup(
        indices, offsets, like, module.index_remapping_hash_table_offsets
    )
    return list(found.split(sizes))
