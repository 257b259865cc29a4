"""The setup of the impl that runs on OpenCL. It is apart from bench.py, which must load without pyopencl."""

from collections.abc import Callable
from typing import Any, Protocol

import pyopencl as cl
from pyopencl.array import Array
from torch import Tensor

from ops.backend.case import Case
from ops.depthwise import bench, opencl, tiling


class QueuedCase(Case, Protocol):
    queue: cl.CommandQueue


def ours(case: QueuedCase, x: Tensor, weight: Tensor, options: dict[str, Any]) -> Callable[[], Array]:
    return opencl.prepared(case.queue, x, weight, **options)


def skip(case: QueuedCase) -> str | None:
    if case.variant not in tiling.VARIANTS["forward"]:
        return "the OpenCL kernel has no gradients"
    output = bench.geometry_for(case).output_shape(case.shape["batch"])
    return opencl.why_unfit(case.queue.device, case.dtype, [*bench.shapes_of(case), output])
