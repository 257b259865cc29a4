import ctypes
import functools
import re
import struct
from pathlib import Path

import pytest
import torch

import runner
from runner.config import ops
from runner.config.catalog import Catalog
from runner.worker import torch_private
from runner.worker.impls.sources import builds, cuda, nvrtc
from tests.support import ROOT
from tests.support.command import opsweep, quickly, write
from tests.support.emulator.machine import Machine, Memory, parse

IN_C = """
    #include "factor.h"
    void scale(const OPSWEEP_DTYPE* x, OPSWEEP_DTYPE* out, int n) {
        for (int i = 0; i < n + EXTRA; i++) out[i] = FACTOR * x[i];
    }
"""
IN_CUDA = """
    #include <stdint.h>
    #include <math.h>
    #include <cuda_runtime.h>
    __global__ void scale(const float* __restrict__ x, float* out, int32_t n, float factor) {
        int i = blockIdx.x * BLOCK + threadIdx.x;
        if (i < n) out[i] = factor * x[i];
    }
"""
C_KEYS = {"source": "scale.c", "outputs": [{"size": ["n"]}], "args": ["in0", "out0", {"int32": "n"}]}
C_KEYS |= {"kwargs": {"EXTRA": 0}}
CUDA_KEYS = {"source": "scale.cu", "outputs": [{"size": ["n"]}], "params": {"BLOCK": 32}}
CUDA_KEYS |= {
    "args": ["in0", "out0", {"int32": "n"}, {"float32": 2}],
    "grid": "cdiv(n, BLOCK)",
    "block": "BLOCK",
}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    files = {"scale.c": IN_C, "scale.cu": IN_CUDA, "factor.h": '#include "deep/two.h"\n#define FACTOR TWO\n'}
    monkeypatch.chdir(write(tmp_path, files | {"deep/two.h": "#define TWO 2\n"}))


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_gpu(request, monkeypatch):
    """`rows_of` for a CUDA kernel. Without a GPU, a stand-in for the driver runs the PTX in the emulator."""
    pytest.importorskip("cuda.bindings")
    if request.param == "cuda":
        return lambda mine, **keys: rows_of(CUDA_KEYS | mine, device="cuda", **keys)
    memory, data_ptr, programs, compiled = Memory(), torch.Tensor.data_ptr, {}, nvrtc.compiled

    def recorded(*args):
        code = compiled(*args)
        programs[code.cubin] = code.ptx
        return code

    def launch(config, function, _, extra):
        blocks, _, _, threads = struct.unpack_from("4I", config._obj)
        arguments = ctypes.string_at(extra._obj[1], ctypes.c_size_t.from_address(extra._obj[3]).value)
        widths = re.findall(r"\.param \.\w(32|64)", ptx := programs[function])
        values = struct.unpack("".join({"32": "I", "64": "Q"}[width] for width in widths), arguments)
        Machine(parse(ptx), memory, blocks, threads, struct.pack(f"{len(values)}Q", *values)).run()
        return 0

    def allowed(tensor):
        memory.allow(tensor, data_ptr(tensor))
        return data_ptr(tensor)

    monkeypatch.setattr(torch.Tensor, "data_ptr", allowed)
    monkeypatch.setattr(nvrtc, "compiled", recorded)
    monkeypatch.setattr(cuda, "_loaded", lambda cubin, *_: cubin)
    monkeypatch.setattr(
        cuda, "_driver", lambda: type("Driver", (), {"cuLaunchKernelEx": staticmethod(launch)})
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch_private, "current_stream", lambda gpu: lambda: 0)
    return lambda mine, **keys: rows_of(CUDA_KEYS | {"needs": {"devices": "cpu"}} | mine, **keys)


def rows_of(mine, **keys):
    """Those of `mine`, which must double its input."""
    keys = {"inputs": [{"size": ["n"]}], "shape": {"n": 50}, "timing": {"iters": 1, "warmup": 0}} | keys
    rows = runner.bench({"torch": lambda x, *_: 2 * x, "mine": mine}, **keys).rows
    return rows[rows["impl"] == "mine"].to_dict("records")


def test_c_is_checked_like_any_impl_in_each_dtype_with_params_as_macros():
    rows = rows_of(C_KEYS | {"params": {"EXTRA": [0, -1, 1]}}, dtype=["float", "double"])
    assert [row["status"] for row in rows] == ["ok", "wrong", "wrong"] * 2
    assert "past the end" in rows[2]["reason"]


def test_cpp_needs_no_extern_and_may_take_numbers_and_give_several_outputs():
    code = """
        #include <algorithm>
        namespace my { template <int K> void split(const float* x, double by, float* out, long* count) {
            std::transform(x, x + K, out, [=](float v) { return v * by; });
            *count += K;
        } }
    """
    write(Path(), {"split.cpp": code})
    outputs = [{"size": ["arg0[0]"]}, {"size": [], "dtype": "int64", "distribution": "zeros"}]
    mine = {"source": Path("split.cpp"), "function": "my::split<5>", "outputs": outputs}
    theirs = {"torch": lambda x, by: (x * by, torch.tensor(5))}
    assert runner.bench(theirs | {"mine": mine}, args=(torch.randn(5), 0.5), timing="quick").assert_ok()


def test_a_source_may_write_its_input():
    write(Path(), {"twice.c": "void twice(float* x, int n) { while (n--) x[n] *= 2; }"})
    [row] = rows_of({"source": "twice.c", "args": ["in0", {"int": "n"}], "inplace": [0]})
    assert row["status"] == "ok"


def test_a_build_is_kept_until_the_source_a_header_or_a_flag_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSWEEP_CACHE_DIR", str(tmp_path / "cache"))

    def after(files, **keys):
        write(tmp_path, files)
        return rows_of(C_KEYS | keys)[0]["status"], len(list(tmp_path.glob("cache/sources/*")))

    assert after({}) == after({"other.h": ""}) == ("ok", 1)
    assert after({"deep/two.h": "#define TWO 3\n"}) == ("wrong", 2)
    assert after({"scale.c": IN_C.replace("FACTOR *", "2 *")}) == ("ok", 3)
    assert after({}, flags="-O1") == ("ok", 4)
    by_macro = {"scale.c": IN_C, "factor.h": "#include WHERE\n", "inc/f.h": "#define FACTOR 2\n"}
    assert after(by_macro, flags=["-I", "inc", "-DWHERE=<f.h>"]) == ("ok", 5)
    assert after({"inc/f.h": "#define FACTOR 4\n"}, flags=["-I", "inc", "-DWHERE=<f.h>"]) == ("wrong", 6)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"kwargs": {"EXTRA": "oops"}}, "oops"),
        ({"function": "scalee"}, "scalee"),
        ({"args": ["in0", "out0"]}, "too few arguments"),
        ({"args": ["in0", {"int32": "n"}, "out0"]}, "pointer"),
        ({"args": ["in0", "out0", {"int8": "n * 9"}]}, "450, which is no int8"),
        ({"outputs": [{"size": ["n / 4"]}]}, "12.5, and must be a whole number"),
    ],
)
def test_what_does_not_build_or_fit_is_an_error_row_with_the_compilers_message(keys, said):
    [row] = rows_of(C_KEYS | keys)
    assert (row["status"], said in row["reason"]) == ("error", True), row["reason"]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"source": "scael.c"}, "there is no file"),
        ({"source": "factor.h"}, "must be a .c"),
        ({"call": torch.sin}, "give one of them"),
        ({"outputs": []}, "there is no out0"),
        ({"args": ["in1"]}, "there is no in1"),
        ({"args": ["n"]}, "a scalar such as"),
        ({"args": [{"int23": "n"}]}, "did you mean 'int32'"),
        ({"args": [{"int32": "nn"}]}, "did you mean 'n'"),
        ({"grid": [1]}, "is for a CUDA kernel"),
        ({"source": "scale.cu"}, "needs `grid` and `block`"),
        ({"params": {"my-size": [1]}}, "name of a macro$"),
        ({"params": {"4)": [1]}}, "put a range in quotes"),
    ],
)
def test_a_mistake_in_the_keys_is_named(keys, said):
    with pytest.raises(runner.UsageError, match=said):
        rows_of(C_KEYS | keys)


def test_resume_refuses_after_a_header_has_changed(tmp_path):
    op = {"inputs": [{"size": ["n"]}], "impls": {"mine": C_KEYS}}
    outcome = quickly(write(tmp_path, {"op/scale.yaml": str(op)}), "op=scale", "shape.n=4", config=tmp_path)
    outcome.assert_all_ok()
    opsweep(write(tmp_path, {"deep/two.h": "#define TWO 3\n"}), "resume", outcome.run).assert_refused("two.h")


def test_a_cuda_kernel_is_launched_with_its_grid_and_its_arguments(on_gpu):
    rows = on_gpu({"params": {"BLOCK": [32, 64]}, "grid": "min(cdiv(n, BLOCK), 1)"})
    assert [row["status"] for row in rows] == ["wrong", "ok"], rows[1]["reason"]
    [row] = on_gpu({"args": None}, inputs=[{"size": ["n"]}, {"field": "n"}])
    assert "takes 4 arguments, and `args` gives 3: in0, in1, out0" in row["reason"]
    [row] = on_gpu(
        {"args": ["in0", "out0", "in1", "in2"]}, inputs=[{"size": ["n"]}, {"field": "n"}, {"value": 2}]
    )
    assert row["status"] == "ok"


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"args": ["in0", "out0", {"int64": "n"}, {"float32": 2}]}, "n (int64) does not fit parameter 2"),
        (
            {"args": ["in0", "out0", {"int32": "n"}, {"int32": 2}]},
            "parameter 3 of scale(float const*, float*, int",
        ),
        ({"args": ["in0", {"int64": 0}, {"int32": "n"}, {"float32": 2}]}, "which is float*"),
        ({"args": ["in0", "out0", "out0", {"float32": 2}]}, "out0 (float32 tensor) does not fit"),
        ({"outputs": [{"size": ["n"], "dtype": "half"}]}, "out0 (float16 tensor) does not fit"),
        ({"function": "scalee"}, '"scalee" is undefined'),
        (
            {"params": {"BLOCK": "oops"}, "grid": 1, "block": 1},
            'scale.cu(6): error: identifier "oops" is undefined',
        ),
    ],
)
def test_a_cuda_kernel_that_does_not_build_or_fit_is_never_launched(on_gpu, keys, said):
    [row] = on_gpu(keys)
    assert (row["status"], said in row["reason"]) == ("error", True), row["reason"]


def test_the_ptx_of_each_build_is_written(on_gpu, tmp_path, monkeypatch):
    bound = []
    monkeypatch.setattr(
        cuda, "launcher", lambda *args, real=cuda.launcher: bound.append(real(*args)) or bound[-1]
    )
    on_gpu({})
    kernel = type("Kernel", (), {"launch": staticmethod(bound[0]), "__call__": None})
    cuda.write_ptx(functools.partial(kernel()), tmp_path / "code", "mine BLOCK=32")
    [file] = tmp_path.glob("code/mine_BLOCK_32_*.cu.ptx")
    assert ".entry _Z5scale" in file.read_text()


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16], ids=str)
def test_one_cuda_source_serves_each_dtype(dtype):
    pytest.importorskip("cuda.bindings")
    write(Path(), {"same.cu": 'extern "C" __global__ void same(const OPSWEEP_DTYPE* x, float4* y) {}'})
    code = nvrtc.compiled(builds.Source("same.cu", "same", [], None), {}, dtype, (8, 0))
    assert code.parameters == [f"{'__half' if dtype == torch.half else '__nv_bfloat16'} const*", "float4*"]


@pytest.mark.parametrize("shared", [0, 1])
def test_the_cuda_example_compiles_without_a_gpu_and_stays_in_registers(shared):
    pytest.importorskip("cuda.bindings")
    catalog = Catalog([ROOT / "examples"])
    call = ops.parse(catalog.read("op", "conv3x3"), catalog).variants[0].impls[-1].call
    macros = call.params | {"SHARED": shared, "TILE_X": 4, "TILE_Y": 6}
    ptx = nvrtc.compiled(call.source, macros, torch.float32, (9, 0)).ptx
    assert (".local" in ptx, ".extern .shared" in ptx) == (False, bool(shared))


@pytest.mark.gpu
def test_a_cuda_kernel_gets_much_shared_memory_and_dump_code_writes_its_ptx(tmp_path):
    through = IN_CUDA.replace("if (i", "extern __shared__ float held[]; held[20000 + i] = factor; if (i")
    write(tmp_path, {"scale.cu": through.replace("= factor *", "= held[20000 + i] *")})
    [row] = rows_of(CUDA_KEYS | {"shared": "4 * 21000"}, device="cuda", dump_code=True, out=tmp_path / "run")
    assert row["status"] == "ok"
    assert len(list(tmp_path.glob("run/code/*.cu.ptx"))) == 1
