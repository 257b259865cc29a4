import re

import pytest
import torch
from torch import nn

from ops import sparsity
from ops.backend.runtime import tma_tiles
from ops.sparsity.linear import codes, formats, repeats
from ops.sparsity.linear.tiling import TILINGS, Tile, restores, tiling_for
from tests.kernels.embeddings.support import assert_same, normal
from tests.kernels.sparsity.linear.support import converted
from tests.kernels.sparsity.support import BFLOAT, HALF, assert_near

pytest.importorskip("numba_cuda")
from ops.sparsity.linear import cuda, input_kernel, product_kernel
from tests.support import emulator

pytestmark = pytest.mark.xdist_group("emulated_linear")
SIZES = {"semi": 0, "int8": 0, "int4": 128, "block": 64}
EVERY_TILING = [(kind, tiling) for kind, tilings in TILINGS.items() for tiling in tilings]


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def hopper(request, monkeypatch):
    """The device of the tensors that the Hopper kernels are given."""
    device = torch.device("cuda" if request.param == "cuda" else "cpu")
    if request.param == "emulated":
        emulator.install(monkeypatch)
        monkeypatch.setattr(formats, "has_kernel", lambda *layer: True)
        monkeypatch.setattr(formats, "_kernels", lambda device: cuda)
        monkeypatch.setattr(cuda.backend, "multiprocessors", lambda device: 2)
    elif not tma_tiles.is_hopper(device):
        pytest.skip("needs a Hopper GPU")
    yield device
    cuda._plan.cache_clear()
    repeats._known.clear()
    tma_tiles.tensor_map.cache_clear()


def layer_of(kind, inputs, outputs, device, dtype=HALF, size=None, bias=True):
    torch.manual_seed(0)
    sized = {"int4": sparsity.Int4SemiSparseConfig, "block": sparsity.BlockSparseWeightConfig}.get(kind)
    layer = nn.Linear(inputs, outputs, bias, dtype=dtype).requires_grad_(False).to(device)
    return converted(layer, kind, sized and sized(size or SIZES[kind]))


def assert_right(layer, x, is_restored=False):
    """Each element is within a rounding of its exact value, and a little for the float32 sums."""
    weight = (layer.weight if is_restored else layer.weight.float()).to_dense().double()
    given = torch.mul(*codes.of_input(x)) if layer.weight.kind == "int8" else x
    want = given.double() @ weight.t() + (0 if layer.bias is None else layer.bias.double())
    got = layer(x)
    assert (got.dtype, got.is_contiguous()) == (x.dtype, True)
    torch.testing.assert_close(got.double(), want, rtol=torch.finfo(x.dtype).eps, atol=1e-4)


@pytest.mark.parametrize(("kind", "tiling"), EVERY_TILING, ids=str)
def test_every_tiling_handles_edges_and_several_tiles_and_rounds_of_stages(kind, tiling, hopper, monkeypatch):
    monkeypatch.setattr(cuda, "tiling_for", lambda *sizes: tiling)
    monkeypatch.setattr(cuda, "BAND_BYTES", 2 * tiling.rows * 1200)
    rows, inputs, outputs = (2 * tiling.rows + 3, 584, 270) if hopper.type == "cpu" else (700, 2120, 4302)
    x = normal(rows, inputs, device=hopper)
    assert_right(layer_of(kind, inputs, outputs, hopper), x, kind == "int4" and restores(tiling.rows))


@pytest.mark.parametrize(("split", "inputs"), [(2, 2600), (4, 600)])
@pytest.mark.parametrize("kind", TILINGS)
def test_a_cluster_splits_a_tiles_inputs_even_if_some_blocks_get_none(
    kind, split, inputs, hopper, monkeypatch
):
    monkeypatch.setattr(cuda, "tiling_for", lambda *sizes: min(TILINGS[kind])._replace(split=split))
    assert_right(layer_of(kind, inputs, 70, hopper), normal(19, inputs, device=hopper))


@pytest.mark.parametrize(("dtype", "size"), [(BFLOAT, 32), (HALF, 64), (BFLOAT, 512)], ids=str)
def test_many_rows_meet_the_int4_weights_of_to_dense_at_any_magnitude(dtype, size, hopper, monkeypatch):
    monkeypatch.setattr(cuda, "tiling_for", lambda *sizes: max(TILINGS["int4"]))
    sizes = torch.tensor([1e-6, 1e-3, 1, 65504], device=hopper).repeat(2)[:, None]
    layer = nn.Linear(600, 8, bias=False, device=hopper, dtype=dtype).requires_grad_(False)
    layer.weight.copy_(normal(8, 600, device=hopper).float().clamp(-1, 1) * sizes)
    converted(layer, "int4", sparsity.Int4SemiSparseConfig(size))
    assert torch.equal(
        layer(torch.eye(600, device=hopper, dtype=dtype)[-250:]), layer.weight.to_dense().t()[-250:]
    )


@pytest.mark.parametrize("kind", TILINGS)
def test_a_repeated_call_skips_the_checks_and_follows_its_arguments(kind, hopper, monkeypatch):
    layer, other = layer_of(kind, 128, 70, hopper), layer_of(kind, 128, 70, hopper)
    x, y = normal(2, 2, 3, 128, device=hopper)
    want = [layer(one.flatten(0, 1)).view(2, 3, 70) for one in (x, y)]
    layer(x)
    with monkeypatch.context() as patched:
        patched.setattr(formats, "linear", None)
        assert_same([layer(x), layer(y)], want)
        layer.bias.data = layer.bias + 1
        assert_near(layer(x), want[0] + 1)

    unaligned = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    strided = x.transpose(0, 2).contiguous().transpose(0, 2)
    assert_same([other(x), other(x), other(unaligned), other(strided)], [want[0]] * 4)
    assert other(x.clone().requires_grad_()).requires_grad
    with torch.autocast(hopper.type, BFLOAT):
        assert other(x).dtype == BFLOAT
    with pytest.raises(ValueError, match=r"but the input is torch\.float32"):
        other(x.float())


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        ("semi", 0),
        ("int8", 0),
        ("int4", 32),
        ("int4", 64),
        ("int4", 512),
        ("block", 16),
        ("block", 32),
        ("block", 128),
    ],
)
def test_bfloat16_and_other_sizes_of_groups_and_blocks(kind, size, hopper):
    layer = layer_of(kind, 1027, 133, hopper, BFLOAT, size, bias=False)
    assert_right(layer, normal(5 + 8 * (size == 64), 2 * 1027, dtype=BFLOAT, device=hopper)[:, ::2])


def test_a_layer_with_no_blocks_gives_its_bias(hopper):
    layer = nn.Linear(64, 70, device=hopper, dtype=HALF).requires_grad_(False)
    layer.weight.zero_()
    sparsity.sparsify_(layer, sparsity.BlockSparseWeightConfig())
    assert_same(layer(normal(3, 64, device=hopper)), layer.bias.expand(3, 70))


def test_an_unaligned_input_and_a_strided_bias_work(hopper):
    layer = layer_of("semi", 64, 64, hopper)
    layer.bias.data = normal(128, device=hopper)[::2]
    assert_right(layer, normal(3 * 64 + 1, device=hopper)[1:].view(3, 64))


@pytest.mark.parametrize("dtype", [HALF, BFLOAT], ids=str)
def test_inputs_are_quantised_to_the_same_bits_as_in_torch(dtype, hopper):
    sizes = torch.tensor([0, 1e-7, 1e-4, 0.3, 1, 7, 1e4], device=hopper)[:, None]
    x = (normal(7, 8208, device=hopper) * sizes).to(dtype)
    signed, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(7, 1, dtype=torch.float32)
    input_kernel.quantize(dtype).on(hopper.index or 0, 7)(
        x.data_ptr(), signed.data_ptr(), scales.data_ptr(), 8208
    )
    assert_same([signed.to(dtype), scales], list(codes.of_input(x.cpu())))


@pytest.mark.parametrize(
    ("inputs", "outputs", "split", "dtype"),
    [
        (1027, 333, 1, BFLOAT),
        (8300, 70, 2, HALF),
        (600, 8, 4, HALF),
        (16384, 8, 4, HALF),
        (16390, 8, 1, HALF),
    ],
    ids=str,
)
def test_one_int8_row_takes_one_launch_and_gives_the_same_bits_as_among_others(
    inputs, outputs, split, dtype, hopper, monkeypatch
):
    monkeypatch.setattr(cuda, "tuned_tile", lambda *layer: Tile(16, 1, split))
    layer, x = layer_of("int8", inputs, outputs, hopper, dtype), normal(2, inputs, dtype=dtype, device=hopper)
    x[0, -1], x[1, 3] = 9, torch.nan
    want = layer(x)
    monkeypatch.setattr(input_kernel, "quantize", None)
    assert_same(layer(x[:1]), want[:1])
    assert layer(x[1:]).isnan().all()


def test_a_row_too_long_for_shared_memory_is_quantised_by_a_launch_of_its_own():
    chosen = [tiling_for("int8", 0, 1, (4096, inputs), 132, Tile()) for inputs in (16384, 32768, 32769)]
    assert [one.codes for one in chosen] == [16384, 32768, 0]


def test_a_nan_or_an_infinity_in_an_int8_input_spoils_its_row_alone(hopper):
    layer, x = layer_of("int8", 64, 8, hopper), normal(3, 64, device=hopper)
    x[0, 5], x[2, 9] = torch.nan, torch.inf
    assert layer(x).isnan().sum(1).tolist() == [8, 0, 8]


@pytest.mark.parametrize(("kind", "tiling"), EVERY_TILING, ids=str)
def test_compiles_without_a_gpu_stays_in_registers_and_overlaps_its_products(kind, tiling):
    log = product_kernel.kernel(kind, HALF, SIZES[kind], tiling).code((9, 0)).resources
    assert max(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill)", log))) == 0
    assert "serialized" not in log


@pytest.mark.parametrize("kind", TILINGS)
def test_few_rows_get_a_small_tile_and_many_a_large_one(kind):
    chosen = [tiling_for(kind, SIZES[kind], rows, (24576, 8192), 132, Tile()) for rows in (1, 16, 2048)]
    assert [one.rows for one in chosen] == [8 if kind in ("int4", "int8") else 16, 16, 256]


def test_few_tiles_are_split_over_the_multiprocessors_and_a_stage_never_straddles_two_scales():
    chosen = [tiling_for("int4", 128, 16, (outputs, 4096), 132, Tile()) for outputs in (512, 4096, 14336)]
    assert [one.split for one in chosen] == [4, 2, 1]
    assert tiling_for("int4", 768, 16, (14336, 4096), 132, Tile()).depth == 256


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("config", "need"),
    [
        (sparsity.BlockSparseWeightConfig(24), "blocks of 16"),
        (sparsity.Int4SemiSparseConfig(48), "groups of 32"),
    ],
)
def test_a_size_without_a_kernel_warns_and_falls_back(config, need):
    layer, x = nn.Linear(96, 48, device="cuda", dtype=HALF), normal(5, 96, device="cuda")
    with pytest.warns(UserWarning, match=f"falls back .* since the kernel needs ({need}|a Hopper)"):
        sparsity.sparsify_(layer, config)
    assert_near(layer(x), x.float() @ layer.weight.to_dense().float().t() + layer.bias)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", TILINGS)
def test_gives_the_same_bits_at_every_call_and_on_any_stream(kind):
    layer, x = layer_of(kind, 2048, 1152, "cuda"), normal(40, 2048, device="cuda")
    want = layer(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same([layer(x) for _ in range(3)], [want] * 3)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("kind", TILINGS)
def test_a_layer_that_starts_early_waits_for_the_one_ahead(kind, rows):
    layer, x = layer_of(kind, 2048, 2048, "cuda"), normal(rows, 2048, device="cuda")

    def chain(between):
        y = x
        for _ in range(6):
            y = layer(y)
            between()
        return y

    want = chain(torch.cuda.synchronize)
    for _ in range(5):
        torch.cuda._sleep(2_000_000)
        assert_same(chain(lambda: None), want)


@pytest.mark.gpu
@pytest.mark.pooled
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 4096), (4096, 64)])
@pytest.mark.parametrize("kind", ["semi", "int8"])
def test_more_than_2_to_the_31_elements_work(kind, inputs, outputs, free_gib):
    free_gib(12)
    layer, x = (
        layer_of(kind, inputs, outputs, "cuda"),
        torch.randn(2**19 + 5, inputs, device="cuda", dtype=HALF),
    )
    assert_near(layer(x)[-9:], layer(x[-9:]))
