import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ops.calibration import bench, reference, torch_form
from tests.kernels.calibration.support import DTYPES, PUBLIC, SEGMENTED, arguments, assert_right

# Past the size at which the GPU streams, or with none, that at which the CPU starts threads.
LARGE = 2_100_003 if torch.cuda.is_available() else 100_003
SIZES = [300, LARGE]
SPECIAL_LOGITS = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-7, 37.0, -88.5, -89.0, -800.0, 6e4, -6e4]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("variant", PUBLIC)
@settings(max_examples=25)
@given(
    logits=st.integers(0, 1100) | st.sampled_from([16_385, 32_768, 32_769, 70_001]),
    bins=st.integers(1, 200) | st.sampled_from([49, 98, 5000, 7001]),
    segments=st.integers(0, 9),
    positive_weight=st.sampled_from([0.0, 0.4, 1.0, 30.0]),
    bounds=st.sampled_from([(0.0, 1.0), (0.25, 0.75), (-1.0, 2.0)]),
    in_use_after=st.sampled_from([-1, 0, 50]),
    weight=st.sampled_from([0.0, 0.3, 1.0]),
    seed=st.integers(0, 2**31),
)
def test_matches_the_reference(
    variant, dtype, device, logits, bins, segments, positive_weight, bounds, in_use_after, weight, seed
):
    named = arguments(variant, device, dtype, logits, bins, segments, seed)
    named.update(
        positive_weight=positive_weight, bin_ctr_in_use_after=in_use_after, bin_ctr_weight_value=weight
    )
    if variant != "generic":
        named.update(lower_bound=bounds[0], upper_bound=bounds[1])
    special = named["logit"][:: max(1, logits // 12)][: len(SPECIAL_LOGITS)]
    special.copy_(torch.tensor(SPECIAL_LOGITS[: len(special)]))
    before = {name: value.clone() for name, value in named.items() if torch.is_tensor(value)}

    assert_right(variant, named)
    if device.type == "cpu":  # its many temporaries take minutes under compute-sanitizer
        assert_right(variant, named, getattr(torch_form, variant))

    for name, value in before.items():
        torch.testing.assert_close(named[name], value, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("bins", [5000, 7001, LARGE + 9])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("variant", PUBLIC)
def test_large_inputs_match_the_reference_with_tables_of_any_size(variant, dtype, bins, device):
    named = arguments(variant, device, dtype, LARGE, bins, segments=1)
    named["logit"][-len(SPECIAL_LOGITS) :] = torch.tensor(SPECIAL_LOGITS)
    assert_right(variant, named)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_every_16_bit_logit_is_right(dtype, device):
    named = arguments("plain", device, dtype, bins=5000)
    named["logit"] = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    assert_right("plain", named)


def test_a_probability_on_an_edge_is_binned_by_true_division(device):
    for bins in range(1, 400):
        table = torch.zeros(bins, dtype=torch.float64, device=device)
        _, ids = PUBLIC["plain"](torch.tensor([0.0, 50.0], device=device), table, table, 1.0)
        assert ids.tolist() == [math.ceil(0.5 / (1 / bins)) - 1, bins - 1]


@pytest.mark.parametrize("variant", SEGMENTED)
def test_bins_stay_in_their_own_histogram_and_nan_is_bin_zero(variant, device):
    named = arguments(variant, device, logits=3, bins=49, segments=3)
    named["logit"] = torch.tensor([-math.inf, math.inf, math.nan], device=device)
    named["segment_lengths"] = named["segment_value"] = torch.ones(3, dtype=torch.int64, device=device)

    prediction, ids = PUBLIC[variant](**named)

    assert ids.tolist() == [98, 146, 98]
    assert prediction.isnan().tolist() == [False, False, True]


def test_only_a_single_value_in_range_selects_a_histogram(device):
    named = arguments("by_feature", device, logits=10, bins=10, segments=3)
    named["logit"] = torch.zeros(10, device=device)
    named["positive_weight"] = 1.0
    named["segment_lengths"] = torch.tensor([1, 0, 2, 1, 1, 1, 1, -4, 1, 1], device=device)
    named["segment_value"] = torch.tensor([0, 1, 1, 2, 3, -1, 2**32, 1], device=device)
    assert PUBLIC["by_feature"](**named)[1].tolist() == [14, 4, 4, 34, 4, 4, 4, 4, 24, 4]


@pytest.mark.parametrize("logits", SIZES)
@pytest.mark.parametrize("odd_length", [-7, 254, 255, 256, 70_000, 2**31, 2**32 + 1, 2**63 - 1])
def test_odd_lengths_keep_later_logits_in_step_or_fall_back(odd_length, logits, device):
    named = arguments("by_feature", device, logits=logits)
    named["segment_lengths"][logits // 2 : logits // 2 + 3] = odd_length
    assert_right("by_feature", named)


@pytest.mark.parametrize("logits", SIZES)
@pytest.mark.parametrize("kept", [0, 1, 100])
def test_lengths_that_point_past_the_values_use_histogram_zero(kept, logits, device):
    named = arguments("generic", device, logits=logits)
    named["segment_value"] = named["segment_value"][:kept].clone()
    _, ids = assert_right("generic", named)
    assert (ids[250:] < 50).all()


@pytest.mark.parametrize("logits", SIZES)
@pytest.mark.parametrize("narrow", ["segment_lengths", "segment_value"])
def test_lengths_and_values_may_each_be_int32(narrow, logits, device):
    named = arguments("by_feature", device, logits=logits)
    named[narrow] = named[narrow].int()
    assert_right("by_feature", named)


@pytest.mark.parametrize("logits", [3, *SIZES])
@pytest.mark.parametrize("warp", [lambda b: b**9, lambda b: (b * 7).round() / 7, lambda b: b * 3 - 1])
def test_boundaries_may_crowd_repeat_or_leave_the_unit_range(warp, logits, device):
    named = arguments("generic", device, logits=logits, bins=1000)
    named["bin_boundaries"] = warp(named["bin_boundaries"])
    named["logit"][0] = math.nan
    assert_right("generic", named)


@pytest.mark.parametrize("logits", SIZES)
def test_unsorted_boundaries_still_give_a_bin_of_the_right_histogram(logits, device):
    named = arguments("generic", device, logits=logits)
    histograms = PUBLIC["generic"](**named)[1] // 50
    named["bin_boundaries"] = named["bin_boundaries"].flip(0)
    named["bin_boundaries"][::7] = math.nan
    assert torch.equal(PUBLIC["generic"](**named)[1] // 50, histograms)


@pytest.mark.parametrize("logits", [600, LARGE + 1])
@pytest.mark.parametrize("variant", PUBLIC)
def test_strided_and_misaligned_tensors_work(variant, logits, device):
    named = arguments(variant, device, torch.float16, logits)
    tensors = {name: value for name, value in named.items() if torch.is_tensor(value)}
    assert_right(variant, named | {name: torch.cat([t[:1], t])[1:] for name, t in tensors.items()})
    assert_right(variant, named | {name: t.repeat_interleave(2)[::2] for name, t in tensors.items()})
    prediction, ids = assert_right(variant, named | {"logit": named["logit"].view(2, -1).t()})
    assert (prediction.shape, ids.shape) == ((logits // 2, 2), (logits,))


def test_a_scalar_logit_gives_a_scalar_prediction(device):
    named = arguments("plain", device) | {"logit": torch.tensor(0.3, device=device)}
    prediction, ids = assert_right("plain", named)
    assert (prediction.shape, ids.shape) == ((), (1,))


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_the_cpu_result_does_not_depend_on_the_thread_count(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_right("generic", arguments("generic", logits=100_003))
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)


def test_python_threads_may_call_at_once(device):
    problems = [arguments("by_feature", device, logits=40_000, seed=seed) for seed in range(4)]
    expected = [assert_right("by_feature", named) for named in problems]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda named: PUBLIC["by_feature"](**named), problems * 10))
    torch.testing.assert_close(results, expected * 10, rtol=0, atol=0)


@pytest.mark.parametrize("variant", PUBLIC)
def test_the_benchmark_reaches_every_bin_and_both_branches(variant):
    named = arguments(variant, logits=50_000, bins=500)
    _, ids = getattr(reference, variant)(*named.values())
    assert (ids % 500).unique().numel() == 500
    assert 0.8 < (named["bin_num_examples"][ids] > bench.IN_USE_AFTER).double().mean() < 0.95


@pytest.mark.parametrize("variant", PUBLIC)
def test_the_benchmarks_check_refuses_a_neighbouring_bin_and_a_small_error(variant):
    args = tuple(arguments(variant).values())
    prediction, ids = want = getattr(reference, variant)(*args)
    one = torch.arange(300) == 7
    assert "bin id 7" in bench.check((prediction, ids + one), want, args)
    assert "prediction 7" in bench.check((prediction * (1 + 1e-6 * one), ids), want, args)
    assert "must be" in bench.check((prediction.double(), ids), want, args)
