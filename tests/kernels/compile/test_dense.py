"""Calibration, embeddings and depthwise convolution inside a graph."""

import functools

import pytest
import torch

from ops import calibration, embeddings
from ops.depthwise import depthwise_conv2d
from ops.embeddings.merge import transfer
from tests.kernels.compile.support import assert_compiles, assert_registered_rightly
from tests.kernels.embeddings.support import assert_same, bags, normal
from tests.kernels.embeddings.test_merge import ROUTES, gpu, moved

OPERATORS = torch.ops.opsweep
each_dynamism = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])


def batches(dynamic):
    return (10, 13, 70) if dynamic else (10,)


def calibrated(logit, values, lengths, examples, boundaries):
    segments, tables = (values, lengths, 2), (examples, examples / 4)
    return (
        calibration.histogram_binning_calibration(2 * logit, *tables, 0.4, bin_ctr_in_use_after=5),
        calibration.histogram_binning_calibration_by_feature(
            logit.t(), *segments, *tables, 8, 0.4, 0, 1, 5, 0.5
        ),
        calibration.generic_histogram_binning_calibration_by_feature(
            logit, *segments, *tables, boundaries, 1
        ),
    )


def calibration_inputs(batch, device):
    values = torch.arange(3 * batch, device=device) % 4
    tables = torch.arange(24, device=device).double(), torch.linspace(0.1, 0.9, 7, device=device).double()
    return normal(batch, 3, device=device), values, torch.ones_like(values), *tables


@each_dynamism
def test_calibration(dynamic, device):
    assert_compiles(calibrated, *(calibration_inputs(n, device) for n in batches(dynamic)), dynamic=dynamic)


def round_trips(x, dims):
    rows, tables = embeddings.quantize_rowwise(x[:, 1:], 4), embeddings.quantize_tables(x, dims)
    return (
        rows,
        tables,
        embeddings.dequantize_rowwise(rows, 4, torch.half, dim=x.shape[1] - 1),
        embeddings.dequantize_rowwise(embeddings.quantize_rowwise(x.t()[None])),
        embeddings.dequantize_tables(tables, dims),
    )


@each_dynamism
def test_quantising(dynamic, device):
    calls = [(normal(batch, 24, device=device), [8, 16]) for batch in batches(dynamic)]
    assert_compiles(round_trips, *calls, dynamic=dynamic)


@each_dynamism
@pytest.mark.parametrize("dtype", [torch.half, torch.uint8], ids=str)
def test_embedding_bags(dtype, dynamic, device):
    drawn = [bags([8, 20], "int4", batch, device=device) for batch in batches(dynamic)]
    module = embeddings.TableBatchedEmbeddingBag(*drawn[0][0], output_dtype=dtype)

    def pooled(indices, offsets):
        return module(indices, offsets), module(indices, offsets, per_sample_weights=indices / 8)

    assert_compiles(pooled, *(inputs for _, inputs in drawn), dynamic=dynamic)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_bad_indices_are_counted_or_refused(backend, device):
    tables, (indices, offsets) = bags([8, 20], "int4", device=device)
    indices[:2] = 99
    counting, refusing = (
        embeddings.TableBatchedEmbeddingBag(*tables, bounds_check=mode) for mode in ("warning", "fatal")
    )
    got = torch.compile(counting, fullgraph=True, backend=backend)(indices, offsets)
    assert counting.bounds_check_warning.item() == 2
    assert_same(got, counting(indices, offsets))
    with pytest.raises(IndexError, match=r"indices\[0\] is 99"):
        torch.compile(refusing, fullgraph=True, backend=backend)(indices, offsets)


@pytest.mark.parametrize(("sources", "target"), ROUTES)
def test_merging(sources, target):
    def gathered(parts):
        return (
            embeddings.merge_pooled_embeddings(parts, parts[0].shape[0], target),
            embeddings.merge_pooled_embeddings([part.t() for part in parts], parts[0].shape[0], target, 0),
            embeddings.all_to_one_device(parts, target),
        )

    calls = [
        ([moved(normal(batch, 4 + seed, seed=seed), where) for seed, where in enumerate(sources)],)
        for batch in batches(True)
    ]
    assert_compiles(gathered, *calls, dynamic=True)


def test_a_merge_on_given_streams_leaves_the_graph(device):
    parts, streams = [normal(3, 4, device=device)] * 2, [None, None]
    if device.type == "cuda":
        streams[1] = torch.cuda.Stream()
        torch.cuda.synchronize()

    def merged(parts):
        return 2 * embeddings.merge_pooled_embeddings(parts, 3, device, streams=streams)

    with pytest.raises(RuntimeError, match="cannot hold a call with `streams`"):
        torch.compile(merged, fullgraph=True, backend="aot_eager")(parts)
    assert_same(torch.compile(merged, backend="aot_eager")(parts), 2 * torch.cat(parts, 1))


CONVOLUTIONS = {
    "plain": {},
    "fused": {"stride": 2, "padding": "TF_SAME", "relu": True},
    "general": {"layout": "NHWC", "stride": [2, 1], "dilation": (1, 2), "padding": (0, 1, 2, 1)},
    "tiled": {"padding": 1, "tile_rows": 8},
}


def convolution_inputs(name, batch, device, side=12):
    last = "layout" in CONVOLUTIONS[name]
    shapes = (
        [(batch, side, side + 2, 4), (3, 3, 4, 2)] if last else [(batch, 4, side, side + 2), (4, 2, 3, 3)]
    )
    shapes += [(8,), (8,)] * (name in ("fused", "general"))
    # Sums of these are exact, in whichever order a backward kernel takes them.
    return [
        normal(*shape, dtype=torch.float32, device=device, seed=seed).round().requires_grad_()
        for seed, shape in enumerate(shapes)
    ]


def convolved(name, x, weight, scale=None, shift=None):
    return depthwise_conv2d(x, weight, scale=scale, shift=shift, **CONVOLUTIONS[name])


@each_dynamism
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_and_its_gradients(name, dynamic, device):
    calls = [convolution_inputs(name, n, device, side=n + n % 2 + 2) for n in batches(dynamic)[:2]]
    assert_compiles(lambda *tensors: convolved(name, *tensors), *calls, dynamic=dynamic)


def test_a_frozen_filter_and_a_pass_without_gradients(device):
    x, weight, scale, shift = convolution_inputs("fused", 2, device)
    function = functools.partial(convolved, "fused")
    assert_compiles(function, (x, weight.detach(), scale.detach(), shift))
    with torch.no_grad():
        assert_compiles(function, (x, weight, scale, shift))


def test_inductor_finds_the_strides_that_it_was_promised(device):
    def model(of_calibration, x, of_convolution):
        return calibrated(*of_calibration), round_trips(x, [8, 16]), convolved("fused", *of_convolution)

    inputs = (
        calibration_inputs(10, device),
        normal(10, 24, device=device),
        convolution_inputs("fused", 2, device),
    )
    assert_compiles(model, inputs, backend="inductor")


@pytest.mark.parametrize("batch", [0, 1, 5])
def test_the_operators_are_registered_rightly(batch, device):
    logit, _, _, examples, _ = calibration_inputs(batch, device)
    reals = [0.4, 0.0, 1.0, 0.0, 1.0]
    assert_registered_rightly(OPERATORS.calibrate, "plain", [logit.t(), examples, examples / 4], reals, [])
    x = normal(24, batch, device=device).t()
    assert_registered_rightly(OPERATORS.quantize, x, [8, 16], 8)
    assert_registered_rightly(OPERATORS.dequantize, embeddings.quantize_rowwise(x), None, 8, torch.half, None)
    tables, inputs = bags([8, 20], "int4", batch, device=device)
    module = embeddings.TableBatchedEmbeddingBag(*tables)
    buffers = module.weights, module.counts.fill_(7)
    assert_registered_rightly(OPERATORS.look_up, *buffers, list(inputs), module._options.text)
    options = [2, 2], "SAME", None, [1, 1], "NCHW", batch == 5, "relu", [0] * 4
    tensors = convolution_inputs("fused", batch, device)
    assert_registered_rightly(OPERATORS.depthwise_conv2d, *tensors, *options)
    tensors = [one.detach() for one in (OPERATORS.depthwise_conv2d(*tensors, *options), *tensors[:3])]
    assert_registered_rightly(OPERATORS.depthwise_conv2d_backward, *tensors, [True] * 4, *options)


@pytest.mark.parametrize(
    ("source", "target"),
    [("cpu", "cpu"), pytest.param("cpu", "cuda:0", marks=gpu), pytest.param("cuda:0", "cpu", marks=gpu)],
)
def test_the_copies_are_registered_rightly(source, target, monkeypatch):
    parts, place = [normal(5, 4, device=source).t(), normal(4, 3, device=source)], torch.device(target)
    if source == target:  # pinning needs a GPU
        monkeypatch.setattr(transfer, "_empty", lambda shape, dtype, device: torch.empty(shape, dtype=dtype))
    else:
        assert_registered_rightly(OPERATORS.move, parts, place)
    assert_registered_rightly(OPERATORS.merge, parts, 1, place)
    assert_compiles(lambda *parts: OPERATORS.merge(parts, 1, place), parts, backend="inductor")
