import pytest
import torch

from ops.embeddings import (
    TableBatchedEmbeddingBag,
    dequantize_rowwise,
    dequantize_tables,
    merge_pooled_embeddings,
    quantize_rowwise,
    quantize_tables,
)
from ops.embeddings.bags import reference as bags_reference
from ops.embeddings.quantize import reference, torch_form
from tests.kernels.embeddings.support import assert_same, golden, load, numbered

OUTPUTS = {"out_fp32": torch.float32, "out_fp16": torch.float16}


def each(prefix):
    return pytest.mark.parametrize("file", golden(prefix), ids=lambda file: file.stem)


def test_every_golden_vector_is_present():
    counts = [len(golden(prefix)) for prefix in ("quant", "mixeddim", "tbe", "merge", "pipeline")]
    assert counts == [19, 3, 23, 5, 2]


@each("quant")
def test_quantising_and_restoring(file, place):
    stored = load(file, place)
    assert_same(quantize_rowwise(stored["input"], stored["bit_rate"]), stored["out_packed"])
    for name, dtype in OUTPUTS.items():
        assert_same(dequantize_rowwise(stored["out_packed"], stored["bit_rate"], dtype), stored[name])


@each("quant")
def test_the_reference_and_the_torch_form_quantise_alike(file, device):
    stored = load(file, device)
    x, packed, bits = stored["input"].flatten(0, -2), stored["out_packed"].flatten(0, -2), stored["bit_rate"]
    assert_same(reference.quantize(x, x.shape[1:], bits), packed)
    assert_same(torch_form.quantize(x, x.shape[1:], bits), packed)
    assert_same(
        reference.restore(packed, x.shape[1:], bits, torch.float32), stored["out_fp32"].flatten(0, -2)
    )


@each("mixeddim")
def test_the_mixed_dimension_inverse(file, place):
    stored = load(file, place)
    for name, dtype in OUTPUTS.items():
        assert_same(
            dequantize_tables(stored["input"], stored["D_offsets"].diff() - 8, 8, dtype), stored[name]
        )


def pooled(stored, dtype):
    described = numbered(stored, "table"), stored["dims"].tolist(), stored["weight_types"]
    module = TableBatchedEmbeddingBag(*described, stored["pooling_mode"], dtype, stored["bounds_check_mode"])
    result = module(stored["indices"], stored["offsets"], stored.get("per_sample_weights"))
    assert module.bounds_check_warning.item() == stored["out_warnings"]
    return result


@each("tbe")
def test_bags_in_float(file, place):
    stored = load(file, place)
    assert_same(pooled(stored, torch.float32), stored["out_fp32"])


@each("tbe")
def test_bags_in_the_other_outputs(file, device):
    stored = load(file, device)
    assert_same(pooled(stored, torch.float16), stored["out_fp16"])
    torch.testing.assert_close(pooled(stored, torch.bfloat16), stored["out_bf16"], rtol=2**-7, atol=0)
    if "out_int8" in stored:
        assert_same(pooled(stored, torch.uint8), stored["out_int8"])


@each("tbe")
def test_the_reference_pools_alike(file):
    stored = load(file)
    exact = bags_reference.pooled(
        numbered(stored, "table"), stored["dims"].tolist(), [kind.lower() for kind in stored["weight_types"]],
        stored["indices"], stored["offsets"], stored.get("per_sample_weights"),
        stored["pooling_mode"].lower(),
    )  # fmt: skip
    largest = float(exact.abs().max()) if exact.numel() else 0
    torch.testing.assert_close(exact, stored["out_fp32"].double(), rtol=0, atol=2e-6 * largest)


@each("merge")
def test_merging(file, device):
    stored = load(file, device)
    for parts in (numbered(stored, "input"), numbered(load(file), "input")):
        merged = merge_pooled_embeddings(parts, stored["uncat_dim_size"], device, stored["cat_dim"])
        assert merged.device.type == device.type
        assert_same(merged, stored["out_merged"])


@each("pipeline")
def test_the_whole_path(file, place):
    stored = load(file, place)
    sources, bits, dim = numbered(stored, "input"), stored["bit_rate"], stored["embedding_dimension"]
    dims = [dim] * (sources[0].shape[1] // dim)
    merged = merge_pooled_embeddings(
        [quantize_tables(x, dims, bits) for x in sources], len(sources[0]), place
    )
    assert_same(merged, stored["out_packed"])
    assert_same(dequantize_tables(merged, dims * len(sources), bits), stored["out_fp16"])
