"""`check`, on problems of our own in the formats of KernelBench and SOL-ExecBench."""

import json
import shutil
import textwrap

import pytest
import torch

import runner
from tests.support import unavailable
from tests.support.command import opsweep, write

FEW = ["timing.iters=8", "timing.warmup=1"]
PROBLEM = textwrap.dedent("""
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.linear, self.norm = nn.Linear(width, width), nn.BatchNorm1d(width)

        def forward(self, x):
            return self.norm(self.linear(x))

    batch_size = 1 << 30
    width, unused = 4 * 4, 3
    shape = (batch_size, width)

    def get_inputs():
        return [torch.rand(*shape)]

    def get_init_inputs():
        return [width]
""")
SUBCLASS = PROBLEM + "\nclass ModelNew(Model):\n    def forward(self, x):\n        {}\n"
RENAMED = """
    import torch
    from torch import nn
    from helper import linear

    class ModelNew(nn.Module):
        def __init__(self, width):
            super().__init__()
            layer = nn.Linear(width, width)
            self.w, self.b = layer.weight, layer.bias
            self.weight, self.bias = nn.Parameter(torch.ones(1, width)), nn.Parameter(torch.zeros(1, width))
            for name, value in nn.BatchNorm1d(width).named_buffers():
                self.register_buffer(name, value)

        def forward(self, x):
            y = linear(x, self.w, self.b)
            self.running_mean = self.running_mean.lerp(y.mean(0), 0.1)
            self.running_var.lerp_(y.var(0), 0.1)
            self.num_batches_tracked += 1
            return (y - y.mean(0)) * (y.var(0, correction=0) + 1e-5).rsqrt() * self.weight + self.bias
"""
FILES = {
    "problem.py": PROBLEM,
    "same.py": SUBCLASS.format("assert shape == (8, 16); return super().forward(x)"),
    "one/renamed.py": RENAMED,
    "one/helper.py": "from torch.nn.functional import linear",
    "two/renamed.py": RENAMED,
    "two/helper.py": "def linear(x, w, b):\n    return x.abs() @ w.T + b",
    "no_affine.py": SUBCLASS.format("self.norm.weight.fill_(1); return super().forward(x)"),
    "no_statistics.py": SUBCLASS.format("self.norm.track_running_stats = False; return super().forward(x)"),
    "slow.py": SUBCLASS.format("__import__('time').sleep(0.01); return super().forward(x)"),
    "typo.py": "class ModelNew(:",
    "unnamed.py": PROBLEM,
}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, device):
    folder = write(tmp_path_factory.mktemp("check"), FILES)
    files = [name for name in FILES if "helper" not in name]
    return opsweep(
        folder, "check", *files, "shape.batch_size=8", f"device={device}", "--format", "json", *FEW
    )


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("same", "ok", ""),
        ("one/renamed", "ok", ""),
        ("two/renamed", "wrong", "probe `uneven`"),
        ("no_affine", "wrong", "probe"),
        ("no_statistics", "wrong", "argument 0 norm.running_mean"),
        ("typo", "error", "SyntaxError"),
        ("unnamed", "error", "does not define ModelNew"),
    ],
)
def test_each_kernelbench_candidate_is_judged(sweep, name, status, words):
    [found] = [one for one in json.loads(sweep.out)["candidates"] if one["candidate"] == name]
    assert (found["status"], words in found["reason"]) == (status, True), found["reason"]
    assert (found["speedup"] is not None) == (status == "ok")
    assert sweep.row(name)["shape"] == '{"batch_size": 8, "unused": 3, "width": 16}'


def test_the_summary_counts_the_right_and_the_faster(sweep):
    printed = json.loads(sweep.out)
    assert [printed["summary"][name] for name in ("candidates", "right", "share_right")] == [8, 3, 3 / 8]
    assert [one["faster"] for one in printed["candidates"] if one["candidate"] == "slow"] == [False]
    assert (sweep.code, len(runner.load(printed["run"]))) == (1, 9)


def test_a_candidate_that_crashes_costs_its_own_row_and_the_best_device_is_used(tmp_path):
    write(tmp_path, FILES | {"crashes.py": "import ctypes; ctypes.string_at(0)"})
    outcome = opsweep(
        tmp_path, "check", "problem.py", "crashes.py", "same.py", "shape.batch_size=8", *FEW, isolate=True
    )
    assert list(outcome.rows["status"]) == ["ok", "crash", "ok"]
    assert set(outcome.rows["device"]) == {"cuda" if torch.cuda.is_available() else "cpu"}
    assert "Candidates: 2. Right: 1 (50%). Right and faster: " in outcome.out


def test_op_files_make_a_suite_that_is_resumed_as_any_run(tmp_path):
    op = "problem: problem.py\ncandidates: ['*/renamed.py']\nimpls: {two/renamed: {probes: false}}"
    write(tmp_path / "suite", FILES | {"op/kb_a.yaml": op, "op/kb_b.yaml": op + "\ndtypes: bfloat16"})
    first = opsweep(
        tmp_path, "-cd", "suite", "op=glob(kb_*)", "shape.batch_size=8", "device=cpu", "out=run", *FEW
    )
    assert first.code == 0, first.out + first.err
    (tmp_path / "run" / "rows.jsonl").write_text("")
    assert "Candidates: 4. Right: 4 (100%)" in opsweep(tmp_path, "resume", "run").out


def operand(*shape, dtype="bfloat16"):
    return {"shape": list(shape), "dtype": dtype}


REFERENCE = """
import torch

def make(sizes, device):
    return {"ids": torch.randint(sizes["rows"], [sizes["picked"]], device=device)}

def run(x, ids, factor):
    return (x[ids].float() * factor).to(torch.bfloat16)
"""
DEFINITION = {
    "name": "pick",
    "axes": {
        "rows": {"type": "var"},
        "width": {"type": "const", "value": 32},
        "picked": {"type": "expr", "expression": "rows // 2"},
    },
    "inputs": {
        "x": operand("rows", "width"),
        "ids": operand("picked", dtype="int64"),
        "factor": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"y": operand("picked", "width")},
    "custom_inputs_entrypoint": "make",
    "reference": REFERENCE,
}
SOURCES = {"x": {"type": "random"}, "ids": {"type": "custom"}, "factor": {"type": "scalar", "value": 1.5}}
CUDA = """
#include <torch/types.h>
#include <torch/csrc/utils/pybind.h>
using Half = c10::BFloat16;
__global__ void pick(const Half* x, const long* ids, float factor, Half* y) {
    y[blockIdx.x * 32 + threadIdx.x] = float(x[ids[blockIdx.x] * 32 + threadIdx.x]) * factor;
    if (OVERRUN) y[gridDim.x * 32] = 0.f;
}
torch::Tensor run(torch::Tensor x, torch::Tensor ids, double factor) {
    auto y = torch::empty({ids.size(0), 32}, x.options());
    pick<<<ids.size(0), 32>>>(x.data_ptr<Half>(), ids.data_ptr<long>(), factor, y.data_ptr<Half>());
    return y;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }
"""


def solution(content, language="pytorch", path="kernel.py", **spec):
    spec = {"languages": [language], "entry_point": f"{path}::run", **spec}
    return json.dumps({"name": "any", "spec": spec, "sources": [{"path": path, "content": content}]})


def sol_problem(folder, definition=DEFINITION, sources=(SOURCES, SOURCES)):
    workloads = (json.dumps({"axes": {"rows": 8 << n}, "inputs": its}) for n, its in enumerate(sources))
    return write(
        folder, {"pick/definition.json": json.dumps(definition), "pick/workload.jsonl": "\n".join(workloads)}
    )


def test_each_sol_execbench_solution_is_judged_on_each_workload(tmp_path, device):
    writes = "def run(x, ids, factor, y):\n    y[{}] = (x[ids] * factor)[{}]"
    files = {
        "writes.json": solution(writes.format(":", ":")),
        "returns.json": solution(
            "def run(x, ids, factor): return x[ids] * factor", destination_passing_style=False
        ),
        "plain.py": writes.format(":", ":"),
        "partly.json": solution(writes.format(":4", ":4")),
        "cute.json": solution("", "cute_dsl"),
        "escapes.json": solution("", path="../kernel.py"),
        "broken.json": "{",
    }
    write(sol_problem(tmp_path), files)
    outcome = opsweep(tmp_path, "check", "pick", *files, f"device={device}", "--format=json", *FEW)
    found = {one["candidate"]: one for one in json.loads(outcome.out)["candidates"]}
    assert [one["status"] for one in found.values()] == ["ok"] * 3 + ["wrong"] + ["error"] * 3, outcome.out
    partly = [(case["shape"], case["status"]) for case in found["partly"]["cases"]]
    assert partly == [({"rows": 8}, "ok"), ({"rows": 16}, "wrong")]
    assert "the language cute_dsl is not supported" in found["cute"]["reason"]
    assert "must lie inside" in found["escapes"]["reason"]
    assert set(outcome.rows["dtype"]) == {"bfloat16"}


def test_a_workloads_input_may_be_stored(tmp_path):
    from safetensors.torch import save_file

    save_file({"k": torch.tensor([7, 0])}, tmp_path / "ids.safetensors")
    stored = SOURCES | {"ids": {"type": "safetensors", "path": "ids.safetensors", "tensor_key": "k"}}
    write(
        sol_problem(tmp_path, sources=(stored, SOURCES)),
        {"mine.py": "def run(x, ids, f): return x[[7, 0]] * f"},
    )
    rows = opsweep(tmp_path, "check", "pick/definition.json", "mine.py", "device=cpu", *FEW).rows
    assert list(rows.query("impl == 'mine'")["status"]) == ["ok", "wrong"]


@pytest.mark.gpu
def test_cuda_solutions_are_built_and_guarded(tmp_path):
    if not shutil.which("nvcc"):
        unavailable("needs nvcc")
    sources = {
        "right": CUDA.replace("OVERRUN", "0"),
        "overruns": CUDA.replace("OVERRUN", "1"),
        "broken": "oops",
    }
    files = {
        f"{name}.json": solution(text, "cuda_cpp", "k.cu", destination_passing_style=False)
        for name, text in sources.items()
    }
    write(sol_problem(tmp_path, sources=[SOURCES]), files)
    rows = opsweep(tmp_path, "check", "pick", *files, *FEW, isolate=True).rows
    assert list(rows["status"]) == ["ok", "ok", "wrong", "error"], list(rows["reason"])
    assert "past the end" in rows["reason"][2]
    assert "it does not build" in rows["reason"][3]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["problem.py"], "at least one candidate"),
        (["absent.py", "same.py"], "there is no problem at"),
        (["problem.py", "absent.py"], "there is no candidate file"),
        (["one/helper.py", "same.py"], "does not define Model, get_inputs, get_init_inputs"),
        (["typo.py", "same.py"], "cannot be read as Python"),
        (["one", "same.py"], "definition.json: No such file"),
        (["problem.py", "same.py", "shape.batch=8"], "did you mean 'batch_size'"),
        (["pick", "same.py"], "outputs.y.dtype: float4_e2m1 is not supported"),
    ],
)
def test_a_mistake_is_named(tmp_path, words, message):
    sol_problem(write(tmp_path, FILES), DEFINITION | {"outputs": {"y": operand("rows", dtype="float4_e2m1")}})
    opsweep(tmp_path, "check", *words).assert_refused(message)
