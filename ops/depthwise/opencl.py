"""The launcher of the OpenCL kernel in opencl.cl."""

import functools
import math
from collections.abc import Callable, Sequence
from importlib import resources

import numpy as np
import pyopencl as cl
import torch
from pyopencl.array import Array, to_device
from torch import Tensor

from ops.backend.runtime.checks import FLOATS, dense
from ops.depthwise.geometry import Geometry, Padding, Pair, check_column, geometry_of

GROUP_SIZE = 128
# The kernel counts in 32 bits.
MOST_ELEMENTS = 2**31 - 1
_MACROS = {torch.float16: "HALF", torch.bfloat16: "BFLOAT16", torch.float32: "FLOAT", torch.float64: "DOUBLE"}


def prepared(
    queue: cl.CommandQueue,
    x: Tensor,
    weight: Tensor,
    *,
    stride: Pair = 1,
    padding: Padding = "SAME",
    dilation: Pair = 1,
    layout: str = "NCHW",
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    relu: bool = False,
) -> Callable[[], Array]:
    """Builds the kernel and uploads the arguments, which are `depthwise_conv2d`'s.

    Each call of what it returns queues one launch, into the same array. That holds bfloat16 as uint16.
    """
    dtype = dense("x", x, FLOATS).dtype
    geometry = geometry_of(
        x.shape, dense("weight", weight, (dtype,)).shape, stride, padding, dilation, layout
    )
    for name, tensor in (("scale", scale), ("shift", shift)):
        if tensor is not None:
            check_column(name, dense(name, tensor, (dtype,)), geometry)
    shape = geometry.output_shape(len(x))
    if reason := why_unfit(queue.device, dtype, [x.shape, weight.shape, shape]):
        raise ValueError(reason)

    result = Array(queue, shape, _on_host(x.new_empty(0)).dtype)
    if not result.size:
        return lambda: result
    buffers = [
        None if one is None else to_device(queue, _on_host(one)).data for one in (x, weight, scale, shift)
    ]
    arguments = *buffers, result.data, np.uint32(result.size), np.int32(relu), np.array(geometry, np.int32)
    kernel = cl.Kernel(_program(queue.context, dtype, geometry.channels_last), "depthwise")
    group = min(
        GROUP_SIZE, kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, queue.device)
    )
    items = -(-result.size // group) * group

    def launch() -> Array:
        kernel(queue, (items,), (group,), *arguments)
        return result

    return launch


def why_unfit(device: cl.Device, dtype: torch.dtype, shapes: Sequence[Sequence[int]]) -> str | None:
    """Why the kernel cannot run on `device` with tensors of these shapes, if it cannot."""
    if dtype == torch.float64 and "cl_khr_fp64" not in device.extensions.split():
        return "this OpenCL device has no double precision"
    most = min(MOST_ELEMENTS, device.max_mem_alloc_size // dtype.itemsize)
    if (largest := max(map(math.prod, shapes))) > most:
        return f"a tensor has {largest:,} elements, and on this OpenCL device the limit is {most:,}"
    return None


@functools.lru_cache(32)
def _program(context: cl.Context, dtype: torch.dtype, channels_last: int) -> cl.Program:
    source = resources.files("ops.depthwise").joinpath("opencl.cl").read_text()
    macros = _MACROS[dtype], f"CHANNELS_LAST={channels_last}", f"GEOMETRY={','.join(Geometry._fields)}"
    return cl.Program(context, source).build([f"-D{macro}" for macro in macros])


def _on_host(tensor: Tensor) -> np.ndarray:
    flat = tensor.detach().resolve_neg().contiguous().view(-1)
    return (flat.view(torch.uint16) if flat.dtype == torch.bfloat16 else flat).numpy(force=True)
