import math
from functools import partial

import pytest
import torch

from ops.backend.runtime.plans import planned
from tests.kernels.calibration.support import PUBLIC, arguments, assert_right

pytest.importorskip("numba_cuda")
from ops.calibration import api, cuda
from tests.support import emulator


@pytest.fixture
def launched(monkeypatch):
    monkeypatch.setattr(api, "kernels_for", lambda family, device: cuda)
    for variant in PUBLIC:  # so that no plan is shared with the tests of the real kernels
        monkeypatch.setattr(api, f"_{variant}", planned(partial(api._plan, variant), api._BATCHED))
    return emulator.install(monkeypatch)


def awkward(variant, logits, bins):
    named = arguments(variant, dtype=torch.float16, logits=logits, bins=bins, segments=2)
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
    for name in ("MOST_DIRECT_PLAIN", "MOST_DIRECT_SEGMENTED"):
        monkeypatch.setattr(cuda, name, 0)
    # Enough for warps to take a whole step and part of another.
    assert_right(variant, awkward(variant, cuda.PLAIN_THREADS * cuda.ROWS + 45, bins))
    assert len(launched) == launches
    assert "stream" in launched[-1]


def test_the_emulator_notices_an_access_out_of_bounds_or_misaligned(launched):
    logit, ids, table = (
        torch.zeros(9, dtype=torch.float16),
        torch.zeros(9, dtype=torch.int64),
        torch.ones(1).double(),
    )
    addresses = [tensor.data_ptr() for tensor in (logit, ids, logit, table, table)]
    kernel = cuda._direct("plain", torch.float16, torch.int64, torch.int64)
    for shift, count, words in ((0, 10, "out of bounds"), (4, 1, "misaligned")):
        launch = kernel.on(0, 1, 0, 0, 0, 0, count, 0, 1, *[1.0] * 5)
        with pytest.raises(AssertionError, match=words):
            launch(addresses[0], addresses[1] + shift, *addresses[2:])
