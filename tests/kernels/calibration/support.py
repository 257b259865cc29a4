import inspect
from types import SimpleNamespace

import torch

from ops import calibration
from ops.calibration import bench, reference

PUBLIC = {
    "plain": calibration.histogram_binning_calibration,
    "by_feature": calibration.histogram_binning_calibration_by_feature,
    "generic": calibration.generic_histogram_binning_calibration_by_feature,
}
SEGMENTED = ["by_feature", "generic"]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def make_case(variant, device="cpu", dtype=torch.float32, logits=300, bins=50, segments=5, seed=0):
    shape = {"num_logits": logits, "num_bins": bins, "num_segments": segments}
    return SimpleNamespace(variant=variant, shape=shape, dtype=dtype, device=torch.device(device), seed=seed)


def arguments(variant, *args, **kwargs):
    """The benchmark's inputs, by name and in order."""
    names = inspect.signature(PUBLIC[variant]).parameters
    return dict(zip(names, bench.inputs(make_case(variant, *args, **kwargs)), strict=True))


def assert_right(variant, named, function=None):
    args = tuple(named.values())
    got = (function or PUBLIC[variant])(*args)
    verdict = bench.check(got, getattr(reference, variant)(*args), args)
    assert not isinstance(verdict, str), verdict
    return got
