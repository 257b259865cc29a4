import re

import pytest
import torch

from tests.kernels.calibration.support import DTYPES, PUBLIC, arguments, assert_right

pytest.importorskip("numba_cuda")
from ops.calibration import cuda, cuda_two_pass

WIDE, NARROW = (torch.int64,) * 2, (torch.int32,) * 2
# Each variant in half, and each other choice at least once.
FORMS = [(variant, DTYPES[0], *WIDE) for variant in PUBLIC]
FORMS += [("by_feature", DTYPES[1], *NARROW), ("generic", DTYPES[2], *WIDE), ("generic", DTYPES[3], *NARROW)]
KERNELS = [
    *(cuda._direct(*form) for form in FORMS),
    *(cuda._stream_plain(dtype) for dtype in DTYPES),
    *(cuda_two_pass._stream_segmented(*form, False) for form in FORMS if form[0] != "plain"),
    *(cuda_two_pass._prepare(lengths, False) for lengths in (torch.int64, torch.int32)),
]
SIZES = [5000, 2_200_003]


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_compiles_without_a_gpu_and_stays_in_registers(kernel, capability):
    code = kernel.code(capability)
    assert code.cubin.startswith(b"\x7fELF")
    assert ".target sm_{}{}".format(*capability) in code.ptx
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", code.resources)) == {"0"}


@pytest.mark.gpu
@pytest.mark.parametrize("logits", SIZES)
@pytest.mark.parametrize("variant", PUBLIC)
def test_gives_the_same_bits_as_the_cpu(variant, logits):
    named = arguments(variant, logits=logits, bins=5000)
    moved = {name: value.cuda() if torch.is_tensor(value) else value for name, value in named.items()}
    torch.testing.assert_close(
        PUBLIC[variant](**moved), PUBLIC[variant](**named), rtol=0, atol=0, check_device=False
    )


@pytest.mark.gpu
@pytest.mark.pooled
@pytest.mark.parametrize("logits", SIZES)
@pytest.mark.parametrize("variant", PUBLIC)
def test_a_captured_graph_replays_on_new_values(variant, logits):
    named, fresh = (arguments(variant, "cuda", logits=logits + 1, seed=seed) for seed in (0, 1))
    cuda._direct.cache_clear()  # so that loading the kernel happens under capture too
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = PUBLIC[variant](**named)
    for name, value in named.items():
        if torch.is_tensor(value):
            value.copy_(fresh[name])
    graph.replay()
    assert_right(variant, fresh, lambda *_: result)


@pytest.mark.gpu
@pytest.mark.pooled
@pytest.mark.parametrize("logits", SIZES)
def test_runs_on_the_callers_stream_without_waiting(logits):
    named = arguments("generic", "cuda", logits=logits)
    expected = assert_right("generic", named)
    late = torch.zeros_like(named["logit"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        late.copy_(named["logit"])
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = PUBLIC["generic"](**named | {"logit": late})
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.pooled
@pytest.mark.parametrize("variant", ["plain", "generic"])
def test_more_than_2_to_the_31_logits_work(variant, free_gib):
    free_gib(45)
    named = arguments(variant, "cuda", torch.float16, logits=1000)
    expected = assert_right(variant, named)
    named["logit"] = torch.cat([named["logit"].new_zeros(2**31), named["logit"]])
    if variant == "generic":
        lengths = named["segment_lengths"].int()
        named["segment_lengths"] = torch.cat([lengths.new_zeros(2**31), lengths])
    prediction, ids = PUBLIC[variant](**named)
    torch.testing.assert_close((prediction[-1000:], ids[-1000:]), expected, rtol=0, atol=0)
