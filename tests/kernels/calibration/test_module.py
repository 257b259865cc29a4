import pytest
import torch

from ops.backend.runtime import fbgemm
from ops.calibration import HistogramBinningCalibration, histogram_binning_calibration
from tests.support import unavailable


def overconfident(count, device, seed):
    """Logits that are twice the true ones, and labels."""
    random = torch.Generator().manual_seed(seed)
    true = torch.randn(count, generator=random)
    return (2 * true).to(device), (torch.rand(count, generator=random) < true.sigmoid()).to(device)


@pytest.mark.parametrize("bins", [40, torch.linspace(0, 1, 41)[1:-1] ** 2], ids=["equal", "edges"])
def test_it_learns_from_batches_and_lowers_the_error_on_new_examples(bins, device):
    module = HistogramBinningCalibration(bins).to(device)
    logit, label = overconfident(100_000, device, 0)
    assert len(set(module.calibration_error(logit, label))) == 1
    for batch in zip(logit.split(30_000), label.split(30_000), strict=True):
        module.update(*batch)
    assert (module.bin_num_examples.sum(), module.bin_num_positives.sum()) == (100_000, label.sum())
    logit, label = overconfident(100_000, device, 1)
    before, after = module.calibration_error(logit, label)
    assert (before, after) == (pytest.approx(0.1, abs=0.015), pytest.approx(0, abs=0.01))
    assert (module(logit) - (logit / 2).sigmoid()).abs().mean() < 0.02


def test_segments_weights_and_the_error_are_as_worked_by_hand(device):
    def tensor(*values):
        return torch.tensor(values, device=device)

    module = HistogramBinningCalibration(2, num_segments=1, device=device)
    logit, label = tensor(0.8, 0.8, 0.8, 0.2, torch.nan).logit(), tensor(1, 0, 1, 1, 1)
    segments, weight = (tensor(0, 0), tensor(1, 1, 0, 0, 0)), tensor(1, 3, 1, 1, 1)
    module.update(logit, label, *segments, weight=weight)
    assert (module.bin_num_examples.tolist(), module.bin_num_positives.tolist()) == (
        [1, 1, 0, 4],
        [1, 1, 0, 1],
    )
    assert module(logit, *segments)[:4].tolist() == [0.25, 0.25, 1, 1]
    assert module.calibration_error(logit, label, *segments, weight=weight) == pytest.approx((2.8 / 6, 0))
    module.reset()
    assert not module.bin_num_examples.any()


def test_its_counts_survive_a_narrower_model_and_a_state_dict(device):
    module, twin = HistogramBinningCalibration(1), HistogramBinningCalibration(1)
    module.update(torch.zeros(1), torch.ones(1), weight=torch.tensor([2.0**40 + 1], dtype=torch.float64))
    twin.load_state_dict(torch.nn.Sequential(module).to(device, torch.half)[0].state_dict())
    assert (twin.bin_num_examples.item(), module.bin_num_examples.device.type) == (2**40 + 1, device.type)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda it, x: it.update(x, x[:2]), "label has 2 entries for 3"),
        (lambda it, x: it.update(x.expand(2, 3), x.expand(2, 3).t()), r"label has the shape \[3, 2\]"),
        (lambda it, x: it.update(x, x - 1), "from 0 to 1"),
        (lambda it, x: it.update(x, x, weight=x - 1), "not negative"),
        (lambda it, x: it(x, x.int(), x.int()), "takes no segment_value"),
        (lambda it, x: it.calibration_error(x[:0], x[:0]), "no example"),
        (lambda it, x: HistogramBinningCalibration([0.5, 0.1]), "ascend"),
    ],
)
def test_a_mistake_is_named_and_counts_nothing(call, words):
    with pytest.raises(ValueError, match=words):
        call(module := HistogramBinningCalibration(), torch.zeros(3))
    assert not module.bin_num_examples.any()


def test_logits_that_require_a_gradient_get_fbgemms_values_and_the_true_slope(device):
    if reason := fbgemm.why_unavailable(device):
        unavailable(reason)
    logit = torch.tensor([[-2.0, -0.3], [0.9, 3.0]], dtype=torch.float64, device=device, requires_grad=True)
    examples = torch.tensor([9.0, 0, 9, 2], dtype=torch.float64, device=device)
    arguments = examples, examples / 3, 0.7, 0.0, 1.0, 2, 0.6
    assert torch.autograd.gradcheck(lambda x: histogram_binning_calibration(x, *arguments)[0], [logit])
    found = histogram_binning_calibration(logit.float(), *arguments)
    torch.testing.assert_close(
        found, fbgemm.operator("histogram_binning_calibration")(logit.float(), *arguments)
    )
    assert torch.equal(found[0], histogram_binning_calibration(logit.detach().float(), *arguments)[0])
