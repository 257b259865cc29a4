import math

import pytest
import torch

from ops.backend.runtime.checks import kernels_for
from tests.kernels.calibration.support import PUBLIC, arguments


@pytest.mark.parametrize(
    ("variant", "name", "spoil", "error"),
    [
        ("plain", "logit", lambda t: t.long(), TypeError),
        ("plain", "logit", lambda t: t.tolist(), TypeError),
        ("plain", "logit", lambda t: t.to_sparse(), TypeError),
        ("plain", "bin_num_positives", lambda t: t.requires_grad_(), ValueError),
        ("plain", "bin_num_examples", lambda t: t.float(), TypeError),
        ("plain", "bin_num_examples", lambda t: t[:0], ValueError),
        ("plain", "bin_num_examples", lambda t: t.to("meta"), ValueError),
        ("plain", "bin_num_positives", lambda t: t[1:], ValueError),
        ("plain", "positive_weight", lambda _: -1.0, ValueError),
        ("plain", "positive_weight", lambda _: math.nan, ValueError),
        ("plain", "positive_weight", lambda _: "1", TypeError),
        ("plain", "positive_weight", lambda _: [1.0], TypeError),
        ("plain", "upper_bound", lambda _: 0.0, ValueError),
        ("plain", "upper_bound", lambda _: math.inf, ValueError),
        ("by_feature", "segment_lengths", lambda t: t[1:], ValueError),
        ("by_feature", "segment_lengths", lambda t: t.repeat(2), ValueError),
        ("by_feature", "segment_value", lambda t: t.float(), TypeError),
        ("by_feature", "num_segments", lambda n: n + 1, ValueError),
        ("by_feature", "num_segments", lambda _: -1, ValueError),
        ("by_feature", "num_bins", lambda n: n - 1, ValueError),
        ("by_feature", "num_bins", lambda n: n + 0.5, TypeError),
        ("generic", "bin_boundaries", lambda t: t[1:], ValueError),
        ("generic", "bin_boundaries", lambda t: t.float(), TypeError),
        ("generic", "bin_boundaries", lambda _: None, TypeError),
    ],
)
def test_a_wrong_argument_is_named(variant, name, spoil, error):
    named = arguments(variant)
    PUBLIC[variant](**named)  # a plan made for right arguments must not let wrong ones by
    with pytest.raises(error, match=name):
        PUBLIC[variant](**named | {name: spoil(named[name])})


def test_a_logit_that_requires_a_gradient_gets_one_only_where_it_is_recorded():
    named = arguments("plain")
    expected = PUBLIC["plain"](**named)
    named["logit"].requires_grad_()
    with torch.no_grad():
        torch.testing.assert_close(PUBLIC["plain"](**named), expected)
    assert PUBLIC["plain"](**named)[0].requires_grad


def test_another_kind_of_device_is_refused():
    with pytest.raises(ValueError, match="not on mps"):
        kernels_for("ops.calibration", torch.device("mps"))
