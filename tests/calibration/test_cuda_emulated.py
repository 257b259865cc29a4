import math
from functools import partial

import pytest
import torch

from ops.backend.plans import planned
from tests.calibration.support import PUBLIC, arguments, assert_right

pytest.importorskip("numba_cuda")
from ops.calibration import api, arithmetic, cuda
from tests.backend import emulator


@pytest.fixture
def launched(monkeypatch):
    monkeypatch.setattr(api, "kernels_for", lambda family, device: cuda)
    for variant in PUBLIC:  # so that no plan is shared with the tests of the real kernels
        monkeypatch.setattr(api, f"_{variant}", planned(partial(api._plan, variant), api._BATCHED))
    return emulator.install(monkeypatch, [arithmetic, cuda], multiprocessors=1)


def awkward(variant, logits, bins):
    named = arguments(variant, logits=logits, bins=bins, segments=2)
    named["bin_num_examples"] += 1  # Python raises where a GPU divides by zero
    named["logit"][:3] = torch.tensor([math.nan, math.inf, -math.inf])
    if variant != "plain":
        named["segment_lengths"][[40, 41, 90, -30]] = torch.tensor([255, -3, 300, 2**40])
        named["segment_value"] = torch.randint(-1, 3, [len(named["segment_value"]) + 555])
    return named


@pytest.mark.parametrize("variant", PUBLIC)
def test_the_single_launch_is_right_and_in_bounds(variant, launched):
    assert_right(variant, awkward(variant, 2 * cuda.DIRECT_THREADS + 77, bins=50))
    assert len(launched) == 1


@pytest.mark.parametrize(
    ("variant", "bins", "launches"),
    [("plain", 50, 1), ("plain", 5000, 1), ("by_feature", 9000, 2), ("generic", 50, 2)],
)
def test_streaming_is_right_and_in_bounds(variant, bins, launches, launched, monkeypatch):
    for name, value in {"MOST_DIRECT_PLAIN": 0, "MOST_DIRECT_SEGMENTED": 0}.items():
        monkeypatch.setattr(cuda, name, value)
    # Enough for warps to take a whole step and part of another.
    logits = cuda.PLAIN_THREADS * cuda.ROWS + 45
    assert_right(variant, awkward(variant, logits, bins))
    assert len(launched) == launches
    assert "stream" in launched[-1]
