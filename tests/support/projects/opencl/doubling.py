"""A user's OpenCL kernel, used well and badly."""

import functools
import time

import numpy as np
import pyopencl as cl
import pyopencl.array

SOURCE = """
__kernel void twice(__global const float *x, __global float *out, uint count) {
    if (get_global_id(0) < count) out[get_global_id(0)] = 2 * x[get_global_id(0)];
}
"""
HOST_S = 0.005


@functools.cache
def _kernel(context):
    return cl.Kernel(cl.Program(context, SOURCE).build(), "twice")


def on_host(x):
    return 2 * x


def honest(case, x, unwritten=0, host_s=0, wait=False, queue=None):
    queue = queue or case.queue
    source = cl.array.to_device(queue, x.numpy())
    out = cl.array.to_device(queue, on_host(x).numpy())  # as reused memory may have it

    def call():
        if host_s:
            time.sleep(host_s)
        _kernel(queue.context)(
            queue, source.shape, None, source.data, out.data, np.uint32(len(x) - unwritten)
        )
        if wait:
            queue.finish()
        return out

    return call


def slow_host(case, x):
    return honest(case, x, host_s=HOST_S)


def own_queue(case, x):
    return honest(case, x, queue=cl.CommandQueue(case.queue.context))
