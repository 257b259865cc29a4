"""The serving path of a recommendation model: look up, quantise, merge and restore."""

from ops.embeddings.bags.api import TableBatchedEmbeddingBag
from ops.embeddings.merge.api import all_to_one_device, merge_pooled_embeddings
from ops.embeddings.quantize.api import (
    dequantize_rowwise,
    dequantize_tables,
    quantize_rowwise,
    quantize_tables,
)

__all__ = [
    "TableBatchedEmbeddingBag",
    "all_to_one_device",
    "dequantize_rowwise",
    "dequantize_tables",
    "merge_pooled_embeddings",
    "quantize_rowwise",
    "quantize_tables",
]
