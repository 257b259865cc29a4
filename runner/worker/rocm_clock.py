"""Device time on an AMD GPU, which a ROCm build of torch drives through `torch.cuda`."""

import torch

from runner.worker.clock import OtherBuild
from runner.worker.cuda_clock import CudaClock


class RocmClock(CudaClock):
    def _check_build(self) -> None:
        if not torch.version.hip:
            raise OtherBuild("this torch is not built for ROCm")
