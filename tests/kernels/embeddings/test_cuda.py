import re

import pytest
import torch

from ops.embeddings import (
    TableBatchedEmbeddingBag,
    dequantize_rowwise,
    dequantize_tables,
    merge_pooled_embeddings,
    quantize_rowwise,
    quantize_tables,
)
from tests.kernels.embeddings.support import assert_same, bags, normal

pytest.importorskip("numba_cuda")
from ops.embeddings.bags import cuda as lookups
from ops.embeddings.quantize import cuda as rows

HALF, BFLOAT, FLOAT, BYTE, NARROW, WIDE = (
    torch.float16, torch.bfloat16, torch.float32, torch.uint8, torch.int32, torch.int64,
)  # fmt: skip
# Each choice of each kernel stands at least once.
ROW_FORMS = [(HALF, 8, True), (BFLOAT, 4, False), (FLOAT, 2, True)]
LOOKUP_FORMS = [
    ((NARROW, NARROW, HALF, 0), 4, False, True),
    ((NARROW, NARROW, BFLOAT, 0), 4, False, False),
    ((NARROW, NARROW, BYTE, 8), 4, False, True),
    ((NARROW, NARROW, BYTE, 4), 4, False, False),
    ((WIDE, WIDE, FLOAT, 0), 4, False, True),
    *(((NARROW, NARROW, FLOAT, 0), bits, True, True) for bits in (2, 8, 16, 32)),
]
KERNELS = [
    *(kernel(*form) for kernel in (rows._quantize, rows._restore) for form in ROW_FORMS),
    *(lookups._lookup(lookups.Form(*form), bits, False, *rest, False) for form, bits, *rest in LOOKUP_FORMS),
    lookups._lookup(lookups.Form(NARROW, NARROW, FLOAT, 0), 8, True, False, True, False),
    lookups._lookup(lookups.Form(NARROW, NARROW, FLOAT, 0), 4, False, False, True, True),
    lookups._translate(WIDE, NARROW),
    *(kernel(dtype) for kernel in (lookups._find_highest, lookups._repair) for dtype in (NARROW, WIDE)),
]


@pytest.mark.parametrize(
    "capability",
    [(8, 0), pytest.param((9, 0), marks=pytest.mark.xdist_group("emulated_embeddings"))],
    ids=["sm_80", "sm_90"],
)
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_compiles_without_a_gpu_and_stays_in_registers_and_out_of_float64(kernel, capability):
    code = kernel.code(capability)
    assert code.cubin.startswith(b"\x7fELF")
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", code.resources)) == {"0"}
    assert ".f64" not in code.ptx


def whole_path(module, request, device):
    pooled = module(*request)
    parts = [quantize_tables(pooled, module.dims, 4)] * 2
    return dequantize_tables(merge_pooled_embeddings(parts, len(pooled), device), module.dims * 2, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [HALF, BYTE], ids=str)
def test_gives_the_same_bits_as_the_cpu(dtype):
    described, request = bags([300, 64, 12, 40], ["int4", "int8", "int2", "fp16"], batch=200, length=25)
    module = TableBatchedEmbeddingBag(*described, "mean", dtype)
    expected = module(*request)
    assert_same(module.cuda()(*(tensor.cuda() for tensor in request)), expected)


@pytest.mark.gpu
@pytest.mark.pooled
def test_the_whole_path_can_be_captured_and_makes_the_host_wait_for_nothing():
    (described, request), (_, fresh) = (
        bags([300, 64], "int4", 50, device="cuda", seed=seed) for seed in (0, 1)
    )
    module, graph = TableBatchedEmbeddingBag(*described), torch.cuda.CUDAGraph()
    expected = whole_path(module, fresh, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        whole_path(module, request, "cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        result = whole_path(module, request, "cuda")
    for tensor, values in zip(request, fresh, strict=True):
        tensor.copy_(values)
    graph.replay()
    assert_same(result, expected)


@pytest.mark.gpu
@pytest.mark.pooled
def test_more_than_2_to_the_31_elements_work(free_gib):
    free_gib(16)
    count, last = 2**31 // 300 + 100, normal(100, 300, device="cuda")
    x = torch.zeros(count, 300, dtype=HALF, device="cuda")
    x[-100:] = last
    packed = quantize_rowwise(x)
    assert_same(packed[-100:], quantize_rowwise(last))
    assert_same(
        dequantize_rowwise(packed, 8, HALF)[-100:], dequantize_rowwise(packed[-100:].clone(), 8, HALF)
    )

    module = TableBatchedEmbeddingBag([x.view(BYTE)], [300], "fp16")
    del x, packed
    every = torch.arange(count + 1, dtype=NARROW, device="cuda")
    assert_same(module(every[:-1], every)[-100:], last)
