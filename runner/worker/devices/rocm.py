"""An AMD GPU, which a ROCm build of torch drives through `torch.cuda`."""

import torch

from runner.worker.devices.base import OtherBuild
from runner.worker.devices.cuda import CudaDevice


class RocmDevice(CudaDevice):
    def _check_build(self) -> None:
        if not torch.version.hip:
            raise OtherBuild("this torch is not built for ROCm")
