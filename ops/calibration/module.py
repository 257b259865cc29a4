"""A module that fills its own tables from logits and labels."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ops.backend.runtime.checks import dense, integer, real
from ops.backend.runtime.torch_private import HookedModule
from ops.calibration import api


class CalibrationError(NamedTuple):
    """The expected calibration error: how far a group's mean prediction is from its rate of positives."""

    before: float
    after: float


class HistogramBinningCalibration(HookedModule):
    """`update` counts examples into its bins, and a call gives the calibrated predictions of logits.

    `bins` is a number of equal bins, or their ascending inner edges. With `num_segments`, each segment has
    a histogram of its own, and every method takes `segment_value` and `segment_lengths`.
    """

    bin_num_examples: Tensor
    bin_num_positives: Tensor
    bin_boundaries: Tensor | None
    keeps_dtypes = True

    def __init__(
        self,
        bins: int | Sequence[float] | Tensor = 100,
        num_segments: int = 0,
        positive_weight: float = 1.0,
        bin_ctr_in_use_after: int = 0,
        bin_ctr_weight_value: float = 1.0,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        bins = torch.tensor(bins, dtype=torch.float64) if isinstance(bins, Sequence) else bins
        edges = bins.detach().to(device, torch.float64, copy=True) if isinstance(bins, Tensor) else None
        if edges is not None and (edges.ndim != 1 or not (edges.is_meta or (edges.diff() >= 0).all())):
            raise ValueError("bins must be a number, or a vector of edges that ascend")
        self.num_bins = integer("bins", bins, 1) if edges is None else len(edges) + 1  # type: ignore[arg-type]
        self.num_segments = integer("num_segments", num_segments, 0)
        self.positive_weight = real("positive_weight", positive_weight)
        self.bin_ctr_in_use_after = integer("bin_ctr_in_use_after", bin_ctr_in_use_after, 0)
        self.bin_ctr_weight_value = real("bin_ctr_weight_value", bin_ctr_weight_value)
        entries, device = (self.num_segments + 1) * self.num_bins, device if edges is None else edges.device
        for name in ("bin_num_examples", "bin_num_positives"):
            self.register_buffer(name, torch.zeros(entries, dtype=torch.float64, device=device))
        self.register_buffer("bin_boundaries", edges)

    def forward(
        self, logit: Tensor, segment_value: Tensor | None = None, segment_lengths: Tensor | None = None
    ) -> Tensor:
        return self._calibrated(logit, segment_value, segment_lengths, self.bin_ctr_weight_value)[0]

    if TYPE_CHECKING:  # a module's call is untyped
        __call__ = forward

    @torch.no_grad()
    def update(
        self,
        logit: Tensor,
        label: Tensor,
        segment_value: Tensor | None = None,
        segment_lengths: Tensor | None = None,
        *,
        weight: Tensor | None = None,
    ) -> None:
        """Adds these examples to the tables. Each counts `weight` times. A NaN logit is left out."""
        _, bin_ids = self._calibrated(logit, segment_value, segment_lengths, 0.0)
        labels, weights = _examples(logit, label, weight)
        self.bin_num_examples.index_add_(0, bin_ids, weights)
        self.bin_num_positives.index_add_(0, bin_ids, weights * labels)

    @torch.no_grad()
    def calibration_error(
        self,
        logit: Tensor,
        label: Tensor,
        segment_value: Tensor | None = None,
        segment_lengths: Tensor | None = None,
        *,
        weight: Tensor | None = None,
        groups: int = 15,
    ) -> CalibrationError:
        """Without the tables and with them. Predictions are grouped into `groups` equal ranges."""
        groups, (labels, weights) = integer("groups", groups, 1), _examples(logit, label, weight)
        if not (total := float(weights.sum())):
            raise ValueError("there is no example to judge by")

        def error(share: float) -> float:
            p = (
                self._calibrated(logit, segment_value, segment_lengths, share)[0]
                .flatten()
                .double()
                .nan_to_num()
            )
            group = (p * groups).long().clamp(0, groups - 1)
            return float(p.new_zeros(groups).index_add_(0, group, (p - labels) * weights).abs().sum()) / total

        return CalibrationError(error(0.0), error(self.bin_ctr_weight_value))

    def reset(self) -> None:
        """Forgets all examples."""
        self.bin_num_examples.zero_()
        self.bin_num_positives.zero_()

    def extra_repr(self) -> str:
        return (
            f"bins={self.num_bins}, num_segments={self.num_segments}, positive_weight={self.positive_weight}"
        )

    def _calibrated(
        self, logit: Tensor, values: Tensor | None, lengths: Tensor | None, share: float
    ) -> tuple[Tensor, Tensor]:
        """`share` is that of the bin's rate in a prediction."""
        if (values is None, lengths is None) != (not self.num_segments,) * 2:
            need = "needs" if self.num_segments else "takes no"
            raise ValueError(
                f"with num_segments={self.num_segments}, it {need} segment_value and segment_lengths"
            )
        tables, after = (self.bin_num_examples, self.bin_num_positives), self.bin_ctr_in_use_after
        if values is None or lengths is None:
            if self.bin_boundaries is None:
                return api.histogram_binning_calibration(
                    logit, *tables, self.positive_weight, 0.0, 1.0, after, share
                )
            values, lengths = (logit.new_zeros(size, dtype=torch.int32) for size in (1, logit.numel()))
        segments = logit, values, lengths, self.num_segments
        if self.bin_boundaries is None:
            return api.histogram_binning_calibration_by_feature(
                *segments, *tables, self.num_bins, self.positive_weight, 0.0, 1.0, after, share
            )
        return api.generic_histogram_binning_calibration_by_feature(
            *segments, *tables, self.bin_boundaries, self.positive_weight, after, share
        )


def _examples(logit: Tensor, label: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
    """The labels and the weights, flat. Checking them waits for the device."""

    def flat(name: str, given: Tensor) -> Tensor:
        if dense(name, given, None, logit.device).numel() != logit.numel():
            raise ValueError(f"{name} has {given.numel()} entries for {logit.numel()} logits")
        if len(sides := {given.squeeze().shape, logit.squeeze().shape}) > 1 and min(map(len, sides)) > 1:
            raise ValueError(f"{name} has the shape {list(given.shape)}, and logit {list(logit.shape)}")
        return given.flatten().double()

    labels = flat("label", label)
    weights = torch.ones_like(labels) if weight is None else flat("weight", weight)
    if not ((labels >= 0) & (labels <= 1)).all():
        raise ValueError("each label must be from 0 to 1")
    if not ((weights >= 0) & weights.isfinite()).all():
        raise ValueError("each weight must be finite, and not negative")
    return labels, weights * ~logit.flatten().isnan()
