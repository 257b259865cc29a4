"""Unpooled output, shared tables, remapping, FP8 and enums: against plain torch, and against FBGEMM."""

import copy
import warnings

import pytest
import torch

from ops.backend.runtime.fbgemm import why_unavailable
from ops.embeddings import TableBatchedEmbeddingBag as Bag
from ops.embeddings import quantize_tables
from ops.embeddings.bags import peers, reference
from tests.kernels.embeddings.support import assert_same, bags, normal
from tests.support import unavailable

FLOAT = torch.float32


@pytest.fixture
def fbgemm(device):
    if reason := why_unavailable(device):
        unavailable(reason)
    from fbgemm_gpu import split_embedding_configs, split_table_batched_embeddings_ops_common

    return split_table_batched_embeddings_ops_common, split_embedding_configs.SparseType


def assert_like_fbgemms(got, want):
    """Its CUDA kernels round weights to float16."""
    assert_same(got, want) if got.is_cpu else torch.testing.assert_close(got, want, rtol=5e-3, atol=5e-2)


def remapping(size, rows, device, seed=0):
    return torch.randint(-1, rows, (size,), generator=torch.Generator().manual_seed(seed)).int().to(device)


def features_of(indices, offsets, count):
    bounds = offsets[:: (len(offsets) - 1) // count].long()
    return torch.repeat_interleave(bounds.diff())


def test_features_share_tables_and_remapped_indices_reach_their_rows(place):
    (tables, dims, kinds), _ = bags([8, 24], ["int4", "fp8"], rows=7, device=place)
    features, rows = [1, 0, 1], remapping(20, 7, place)
    _, (indices, offsets) = bags([8] * 3, "int4", batch=30, device=place)
    is_remapped = features_of(indices, offsets, 3) != 1
    indices = indices.where(is_remapped, indices % 7)
    indices[::9] = -1
    module = Bag(tables, dims, kinds, "mean", FLOAT, feature_table_map=features, index_remapping=[None, rows])
    each = ([one[table] for table in features] for one in (tables, dims, kinds))
    plain, weights = Bag(*each, "mean", FLOAT), normal(len(indices), dtype=FLOAT, device=place)
    expected = plain(rows[indices].where(is_remapped & (indices >= 0), indices), offsets, weights)
    assert_same(module(indices, offsets, weights), expected)
    assert (module.output_dims, module.bounds_check_total.item()) == ([24, 8, 24], 0)
    assert len(module.weights) < len(plain.weights)


@pytest.mark.parametrize(
    "kinds", [["int4"] * 3, ["int8", "fp16", "int8"], ["fp8", "int2", "fp32"]], ids="-".join
)
def test_unpooled_output_has_the_row_of_each_index(kinds, place):
    (tables, dims, _), (indices, offsets) = bags([20] * 3, kinds, batch=5, device=place)
    indices[[1, 4]] = torch.tensor([-1, 20], dtype=indices.dtype, device=place)
    module = Bag(tables, dims, kinds, "none", FLOAT)
    with pytest.warns(RuntimeWarning):  # noqa: PT031
        found = module(indices, offsets).cpu()
        module(indices[:0], torch.zeros_like(offsets))
    values = torch.stack(
        [reference.values(table, 20, kind) for table, kind in zip(tables, kinds, strict=True)]
    )
    expected = values[features_of(indices, offsets, 3), indices % 20] * (indices != -1)[:, None]
    assert_same(found, expected.float())
    assert module.bounds_check_total.item() == 1
    quantized = Bag(tables, dims, kinds, "none", torch.uint8, "ignore")(indices.long(), offsets.long())
    assert_same(quantized, quantize_tables(found.to(place), [20]))


@pytest.mark.parametrize("pooling", ["sum", "none"])
def test_wild_indices_and_offsets_stay_in_bounds_and_fatal_names_them(pooling, place):
    described, (indices, offsets) = bags([8, 8], "int4", device=place)
    options = {"index_remapping": [remapping(30, 20, place), None]}
    indices[0] = 30
    with pytest.raises(IndexError, match=r"indices\[0\] is 30, but table 0 remaps 30"):
        Bag(*described, pooling, FLOAT, "fatal", **options)(indices, offsets)
    indices[:2] = torch.tensor([2**31 - 1, -(2**31)])
    offsets[[0, 3, -1]] = torch.tensor([-(2**31), 2**31 - 1, 10**6], dtype=torch.int32, device=place)
    assert Bag(*described, pooling, FLOAT, "none", **options)(indices, offsets).isfinite().all()


def test_a_bad_index_warns_and_the_total_outlasts_good_calls(place):
    described, (indices, offsets) = bags([8], "int4", device=place)
    module, bad = Bag(*described), indices.index_fill(0, torch.tensor([0, 2], device=place), 99)
    with pytest.warns(RuntimeWarning, match="out of bounds.*bounds_check_total"):  # noqa: PT031
        module(bad, offsets).cpu()
        module(bad, offsets).cpu()
        module(indices, offsets)  # by now a GPU has told the host
    with warnings.catch_warnings(action="error"):
        module(indices, offsets)
        Bag(*described, bounds_check="ignore")(bad, offsets)
    assert (module.bounds_check_warning.item(), module.bounds_check_total.item()) == (0, 4)
    module.bounds_check_total.zero_()
    assert copy.deepcopy(module).to("meta").to_empty(device=place).bounds_check_total.item() == 0


def test_a_state_holds_the_remapping_and_tells_fp8_from_int8():
    tables = [normal(9, 16, dtype=FLOAT)]
    ours, other = (
        Bag.from_float(tables, "fp8", index_remapping=[remapping(12, 9, "cpu", n)]) for n in (0, 1)
    )
    other.load_state_dict(ours.state_dict())
    assert_same(other.index_remapping, ours.index_remapping)
    with pytest.raises(RuntimeError, match="specs"):
        Bag.from_float(tables, "fp8", fp8_exponent_bias=6).load_state_dict(
            Bag.from_float(tables, "fp8").state_dict()
        )


@pytest.mark.parametrize(("bits", "bias"), [(4, 7), (5, 15), (4, 15), (3, 1)])
def test_fp8_is_rounded_and_read_as_by_fbgemm(bits, bias, fbgemm, device):
    options = {"fp8_exponent_bits": bits, "fp8_exponent_bias": bias}
    codes, every = torch.arange(256, device=device).byte().view(8, 32), torch.arange(9, device=device).int()
    sizes = Bag([codes], [32], "fp8", "sum", FLOAT, **options)(every[:-1], every)
    assert_same(sizes.cpu(), torch.ops.fbgemm.HFP8QuantizedToFloat(codes.cpu(), bits, bias))

    ties = (sizes.flatten()[:127] + sizes.flatten()[1:128]) / 2
    values = torch.cat([ties, -ties, sizes.max()[None] * 9, normal(257, dtype=FLOAT, device=device)]).view(
        16, 32
    )
    expected = torch.ops.fbgemm.FloatToHFP8Quantized(values.cpu(), bits, bias, float(sizes.max()))
    assert_same(Bag.from_float([values], "fp8", **options).tables[0], expected)


@pytest.mark.parametrize(
    ("pooling", "dims", "kinds", "more"),
    [
        ("sum", [8, 24, 64], ["int4", "fp8", "fp16"], {"feature_table_map": [2, 0, 0, 1]}),
        ("mean", [16, 32], ["int8", "fp8"], {"fp8_exponent_bits": 5, "fp8_exponent_bias": 15}),
        ("none", [16, 16], ["int4", "fp16"], {"feature_table_map": [1, 0, 1]}),
        ("sum", [16, 8], ["int4", "int8"], {"index_remapping": [35, None]}),
        ("none", [16, 16], ["int8", "int8"], {"index_remapping": [35, 20]}),
        (
            "sum",
            [16, 8],
            ["int2", "fp32"],
            {"index_remapping": [35, 25], "use_array_for_index_remapping": False},
        ),
    ],
    ids=["shared", "fp8", "unpooled", "pruned", "pruned unpooled", "hashed"],
)
def test_a_copy_of_fbgemms_module_gives_its_results(pooling, dims, kinds, more, fbgemm, device):
    if sizes := more.get("index_remapping"):
        more = more | {"index_remapping": [size and remapping(size, 20, "cpu", size) for size in sizes]}
    if device.type == "cuda":  # where FBGEMM 1.6 sums INT2 rows wrongly
        kinds = [kind.replace("int2", "int4") for kind in kinds]
    bounds_check = "warning" if hasattr(torch.ops.fbgemm, "bounds_check_indices") else "none"
    (tables, _, _), _ = bags(dims, kinds, device=device)
    theirs = peers.module(tables, dims, kinds, pooling, FLOAT, bounds_check, **more)
    _, request = bags([8] * len(theirs.feature_table_map), "int4", batch=6, device=device)
    ours = Bag.from_fbgemm(theirs)
    assert_like_fbgemms(ours(*request), theirs(*request))
    assert (ours.weight_types, ours.dims) == (kinds, dims)
    assert Bag.from_fbgemm(theirs, output_dtype=torch.bfloat16)(*request).dtype == torch.bfloat16


def test_fbgemms_enums_stand_for_the_names(fbgemm, device):
    (common, types), ((tables, dims, _), request) = fbgemm, bags([8, 8], "int4", device=device)
    ours = Bag(tables, dims, types.INT4, common.PoolingMode.MEAN, types.INT4, common.BoundsCheckMode.V2_FATAL)
    named = Bag(tables, dims, "int4", "mean", torch.uint8, "fatal", 4)
    assert repr(ours) == repr(named)
    assert_same(ours(*request), named(*request))
    assert Bag.from_float([normal(3, 8)] * 2, [types.FP8, "int8"], output_dtype=types.BF16).weight_types == [
        "fp8",
        "int8",
    ]
    with pytest.raises(ValueError, match=r"weight_types must be .* not 'mx4'"):
        Bag(tables, dims, types.MX4)


(TABLES, DIMS, TYPES), (INDICES, OFFSETS) = bags([8, 12], "int4")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pooling": "none"}, "tables of one width"),
        ({"feature_table_map": [0, 0]}, "each of the 2 tables"),
        ({"feature_table_map": [0, 1, 2]}, "and no other"),
        ({"index_remapping": [None]}, "1 entries for 2 tables"),
        ({"index_remapping": [None, torch.tensor([0, 20])]}, r"index_remapping\[1\] has 20"),
        ({"fp8_exponent_bits": 8}, "at most 7"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_option_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        Bag(TABLES, DIMS, TYPES, **options)


def test_weights_without_pooling_and_another_kind_of_module_are_refused():
    with pytest.raises(ValueError, match="per_sample_weights need pooling"):
        Bag(TABLES[:1], [8], "int4", "none")(INDICES, OFFSETS, INDICES.float())
    with pytest.raises(TypeError, match="not a EmbeddingBag"):
        Bag.from_fbgemm(torch.nn.EmbeddingBag(2, 2))
