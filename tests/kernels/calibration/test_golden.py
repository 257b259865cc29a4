import inspect
import math

import numpy as np
import pytest
import torch

from ops.calibration import peers, reference, torch_form
from tests.kernels.calibration.support import DTYPES, PUBLIC, arguments, assert_right, make_case
from tests.support import ROOT

FILES = sorted((ROOT / "tests" / "support" / "golden" / "hbc").glob("*.npz"))
VARIANTS = {function.__name__: variant for variant, function in PUBLIC.items()}


def tensor(array, device):
    if array.dtype == np.uint16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def test_every_golden_vector_is_present():
    assert len(FILES) == 42


@pytest.mark.parametrize("form", ["numba", "reference", "torch"])
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_matches_what_fbgemm_recorded(file, form, device):
    stored = np.load(file, allow_pickle=False)
    variant = VARIANTS[stored["op"].item()]
    args = [
        tensor(stored[name], device) if stored[name].ndim else stored[name].item()
        for name in inspect.signature(PUBLIC[variant]).parameters
    ]
    forms = {"numba": PUBLIC, "reference": vars(reference), "torch": vars(torch_form)}

    prediction, ids = forms[form][variant](*args)

    expected = tensor(stored["out_prediction"], device)
    torch.testing.assert_close(ids, tensor(stored["out_bin_ids"], device), rtol=0, atol=0)
    assert (prediction.shape, prediction.dtype) == (expected.shape, expected.dtype)
    ulp = torch.nextafter(expected.abs(), torch.full_like(expected, math.inf)) - expected.abs()
    assert (((prediction - expected).abs() <= 2 * ulp) | (prediction.isnan() & expected.isnan())).all()


@pytest.mark.parametrize("logits", [5000, 1_200_000])
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("variant", PUBLIC)
def test_agrees_with_the_real_fbgemm(variant, dtype, logits, device):
    pytest.importorskip("fbgemm_gpu")
    case = make_case(variant, device, dtype)
    if reason := peers.fbgemm_skip(case):
        pytest.skip(reason)
    named = arguments(variant, device, dtype, logits, bins=5000, segments=42)

    theirs = assert_right(variant, named, lambda *args: peers.fbgemm(case, *args)())
    ours = assert_right(variant, named)

    same_bin = ours[1] == theirs[1]
    assert same_bin.double().mean() > 0.999
    torch.testing.assert_close(ours[0][same_bin], theirs[0][same_bin])
