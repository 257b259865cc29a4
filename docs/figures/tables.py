"""The tables of docs/performance.md that show rows of `sweep=bench`, by the names of their marks."""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator

from docs.figures.lookup import Case, Lookup, shapes
from docs.figures.page import Line
from runner.report.text import counted, significant, times_as_fast

Table = Callable[[Lookup], Iterator[Line]]

LAYOUTS = ("NCHW", "NHWC")
MODELS = {"MobileNetV2": "mobilenet_v2", "EfficientNet-B0": "efficientnet_b0", "ConvNeXt-T": "convnext_t"}
THREADS = {1: "one thread", 2: "two threads"}


def calibration(device: str, files: str, rows: Lookup) -> Iterator[Line]:
    variants = ("plain", "by_feature", "generic")
    for shape, dtype, variant in itertools.product(shapes("hbc", files), ("half", "float"), variants):
        case = rows.case("hbc", variant, dtype, device, shape)
        line = {"Logits": f"{shape['num_logits']:,}", "Dtype": dtype, "Variant": f"`{variant}`"}
        line |= case.times("numba", "torch", "fbgemm") | {"Over FBGEMM": case.over("fbgemm")}
        if device == "cuda":
            line |= {
                "Our `call_us`": case.time("numba", "call_us"),
                "Over FBGEMM's": case.call_over("fbgemm"),
            }
        yield line | {"Of the roofline": case.roof()}


def embeddings(device: str, rows: Lookup) -> Iterator[Line]:
    def line(work: str, case: Case, with_torch: bool = True) -> Line:
        times = {
            "`numba`": case.time("numba"),
            "`torch`": case.time("torch") if with_torch else "",
            "`fbgemm`": case.time("fbgemm"),
        }
        return {"Work": work} | times | {"Over FBGEMM": case.over("fbgemm"), "Of the roofline": case.roof()}

    by_bits = sorted(shapes("quantize", "large"), key=lambda shape: -shape["bits"])
    for variant, shape in itertools.product(("quantize", "restore"), by_bits):
        work = f"`{variant}`, {shape['bits']} bits, {counted(shape['tables'], 'table')}"
        yield line(work, rows.case("quantize", variant, "half", device, shape))
    for shape in shapes("tbe", "large,long"):
        work = f"INT4 bags, D={shape['dims'][0]}" + ", few and long" * (shape["length"] > 100)
        yield line(work, rows.case("tbe", "default", "half", device, shape), False)
    for work, variant, wire, sources in (
        ("`p2p_quant`, INT8, one source", "p2p_quant", "int8", 1),
        ("merge of 8 half sources", "p2p", "fp16", 8),
    ):
        [shape] = shapes("merge", "large", "shape.dim=304", f"shape.wire={wire}", f"shape.sources={sources}")
        yield line(work, rows.case("merge", variant, "half", device, shape))
    if device == "cuda":
        [shape] = shapes("merge", "default", "shape.dim=160", "shape.wire=fp16", "shape.sources=8")
        case = rows.case("merge", "p2p", "half", device, shape)
        calls = {f"`{impl}`": case.time(impl, "call_us") for impl in ("numba", "torch", "fbgemm")}
        yield (
            line("merge of 8 sources of 128x1600, by `call_us`", case)
            | calls
            | {"Over FBGEMM": case.call_over("fbgemm")}
        )


def copies(rows: Lookup) -> Iterator[Line]:
    for name, src, dst in (("pinned memory to the GPU", "host", 0), ("the GPU to pinned memory", 0, "host")):
        [shape] = shapes("p2p", "default", f"shape.src={src}", f"shape.dst={dst}")
        rate = rows.case("p2p", "default", "half", "cuda", shape)["torch"]["gb_per_s"]
        yield {f"A copy of {shape['megabytes']} MB": name, "GB/s": significant(rate)}


def depthwise_gpu(rows: Lookup) -> Iterator[Line]:
    for file, dtype in (("default", "float"), ("large", "half")):
        for shape, variant in itertools.product(shapes("depthwise", file), ("conv", "relu")):
            case = rows.case("depthwise", variant, dtype, "cuda", shape)
            line = {"Shape": f"`{file}`, {dtype}", "Layout": shape["layout"], "Variant": f"`{variant}`"}
            line |= case.times("numba", "torch", "compiled", "copy")
            line["Over the faster rival"] = case.over("torch", "compiled")
            yield line | {"Our `call_us`": case.time("numba", "call_us")}


def depthwise_models(
    device: str, variant: str, dtype: str, rivals: tuple[str, ...], rows: Lookup
) -> Iterator[Line]:
    batch, threads = (["shape.batch=4"], 2) if device == "cpu" else ([], 1)
    for model, files in (MODELS | {"all their distinct layers": ",".join(MODELS.values())}).items():
        line = {"Model": model}
        for layout in LAYOUTS:
            gains = [
                rows.case("depthwise", variant, dtype, device, shape, threads).gain(*rivals)
                for shape in shapes("depthwise", files, *batch)
                if shape["layout"] == layout
            ]
            line[f"{layout}: geometric mean"] = times_as_fast(statistics.geometric_mean(gains))
            line[f"{layout}: worst layer"] = times_as_fast(min(gains))
        yield line


def depthwise_layers(
    file: str, variant: str, cpu_batch: int, dtypes: tuple[str, ...], device: str, rows: Lookup
) -> Iterator[Line]:
    batch, threads = ([f"shape.batch={cpu_batch}"], 2) if device == "cpu" else ([], 1)
    for dtype, shape in itertools.product(dtypes, shapes("depthwise", file, *batch, "shape.layout=NCHW")):
        size = "x".join(str(shape[name]) for name in ("batch", "channels", "height", "width"))
        taps = shape["filter"] if isinstance(shape["filter"], list) else [shape["filter"]] * 2
        more = [
            f", {name} {shape[name]}" for name in ("stride", "dilation") if shape[name] not in (1, [1, 1])
        ]
        line = {"Input": size, "Filter": "{}x{}".format(*taps) + "".join(more), "Dtype": dtype}
        for layout in LAYOUTS:
            case = rows.case("depthwise", variant, dtype, device, shape | {"layout": layout}, threads)
            line |= {layout: case.time("numba"), f"{layout}, over `torch`": case.over("torch")}
            if device == "cuda":
                line[f"{layout}, by `call_us`"] = case.call_over("torch")
        yield line


def depthwise_published(rows: Lookup) -> Iterator[Line]:
    for shape in shapes("depthwise", "published"):
        case = rows.case("depthwise", "conv", "float", "cuda", shape)
        line = {"Filter": f"{shape['filter']}x{shape['filter']}", "Multiplier": str(shape["multiplier"])}
        yield line | case.times("numba", "torch") | {"Over `torch`": case.over("torch")}


def depthwise_cpu(rows: Lookup) -> Iterator[Line]:
    for shape, variant in itertools.product(shapes("depthwise", "default"), ("conv", "relu")):
        line = {"Layout": shape["layout"], "Variant": f"`{variant}`"}
        for threads, words in THREADS.items():
            case = rows.case("depthwise", variant, "float", "cpu", shape, threads)
            line |= {f"`numba`, {words}": case.time("numba"), f"Over `torch`, {words}": case.over("torch")}
        yield line


def depthwise_opencl(rows: Lookup) -> Iterator[Line]:
    for shape in shapes("depthwise", "default"):
        cases = {name: rows.case("depthwise", name, "float", "opencl", shape) for name in ("conv", "relu")}
        yield {"Layout": shape["layout"]} | {f"`{name}`": case.time("opencl") for name, case in cases.items()}


def sparsifying(rows: Lookup) -> Iterator[Line]:
    for shape in shapes("sp24", "models"):
        line = {"Matrix": f"{shape['rows']}x{shape['cols']}"}
        line["`clone`"] = rows.case("sp24", "clone", "half", "cuda", shape).time("torch")
        for variant in ("sparsify", "apply_dense", "apply_dense_t"):
            case = rows.case("sp24", variant, "half", "cuda", shape)
            line[f"`{variant}`"] = f"{case.time('numba')}, {case.over('xformers')}"
        yield line


def mlps(rows: Lookup) -> Iterator[Line]:
    for shape in shapes("sp24_mlp", "models"):
        line = {"Rows, features": f"{shape['rows']}, {shape['in_features']} to {shape['hidden']}"}
        for variant in ("fw", "fwbw"):
            case = rows.case("sp24_mlp", variant, "half", "cuda", shape)
            line[f"`dense` {variant}"] = case.time("dense")
            line |= {f"`{impl}` {variant}": case.over("dense", impl=impl) for impl in ("act24", "w24")}
        yield line | {
            f"`{impl}` fwbw, by `call_us`": case.call_over("dense", impl) for impl in ("act24", "w24")
        }


def sparse24_linear(rows: Lookup) -> Iterator[Line]:
    for shape in shapes("sp24_mlp", "models"):
        case = rows.case("sp24_mlp", "step", "half", "cuda", shape)
        yield {
            "Rows, features": f"{shape['rows']}, {shape['in_features']} to {shape['hidden']}",
            "`nn.Linear`": case.time("dense", "call_us"),
            "`Sparse24Linear`": case.call_over("dense", "w24"),
        }


def linear_gpu(rows: Lookup) -> Iterator[Line]:
    for shape in shapes("sparse_linear", "large,models"):
        cases = {
            variant: rows.case("sparse_linear", variant, "half", "cuda", shape)
            for variant in ("semi", "int8", "int4", "block")
        }
        line = {"Features": f"{shape['in_features']} to {shape['out_features']}", "Rows": str(shape["rows"])}
        line["`dense`"] = cases["semi"].time("dense", "call_us")
        line |= {f"`{variant}`": case.call_over("dense") for variant, case in cases.items()}
        yield line | {
            f"{rival}'s `{name}`": cases[name].call_over("dense", rival)
            for name, rival in itertools.product(("semi", "block"), ("torch", "torchao"))
        }


def linear_quantized(rows: Lookup) -> Iterator[Line]:
    for shape in shapes("sparse_linear", "large,models"):
        line = {"Features": f"{shape['in_features']} to {shape['out_features']}", "Rows": str(shape["rows"])}
        for variant, rival in (("int8", "dense_fp8"), ("int4", "dense_int4")):
            case = rows.case("sparse_linear", variant, "half", "cuda", shape)
            line |= {f"`{variant}`": case.time("numba"), f"`{variant}` over `dense`": case.over("dense")}
            line[f"Over `{rival}`"] = case.over(rival)
        yield line


def linear_cpu(rows: Lookup) -> Iterator[Line]:
    for shape in shapes("sparse_linear", "default", "shape.rows=1,16,256,2048"):
        line = {"Rows": str(shape["rows"])}
        for threads, words in THREADS.items():
            case = rows.case("sparse_linear", "block", "float", "cpu", shape, threads)
            line[f"`numba`, {words}"] = f"{case.time('numba')}, {case.over('dense')}"
            line[f"`torch`, {words}"] = case.over("dense", impl="torch")
        yield line


def semi_cpu(rows: Lookup) -> Iterator[Line]:
    sizes = "shape.in_features=4096", "shape.out_features=14336", "shape.rows=1,4,16,256,2048"
    for shape in shapes("sparse_linear", "default", *sizes):
        cases = {
            variant: rows.case("sparse_linear", variant, "bfloat16", "cpu", shape, 2)
            for variant in ("semi", "int8", "int4")
        }
        line = {"Rows": str(shape["rows"]), "`dense`": cases["semi"].time("dense")}
        yield line | {f"`{variant}`": case.over("dense") for variant, case in cases.items()}


_training = functools.partial(depthwise_layers, "training", "fwbw", 4)
_filters = functools.partial(depthwise_layers, "large_filters", "conv", 1)

TABLES: dict[str, Table] = {
    "calibration_gpu": functools.partial(calibration, "cuda", "default,medium,large"),
    "calibration_cpu": functools.partial(calibration, "cpu", "tiny,default,medium"),
    "embeddings_gpu": functools.partial(embeddings, "cuda"),
    "embeddings_cpu": functools.partial(embeddings, "cpu"),
    "depthwise_models": functools.partial(depthwise_models, "cuda", "relu", "half", ("torch", "compiled")),
    "depthwise_models_cpu": functools.partial(depthwise_models, "cpu", "conv", "bfloat16", ("torch",)),
    "depthwise_training_gpu": functools.partial(_training, ("half",), "cuda"),
    "depthwise_training_cpu": functools.partial(_training, ("float", "bfloat16"), "cpu"),
    "depthwise_filters_gpu": functools.partial(_filters, ("half",), "cuda"),
    "depthwise_filters_cpu": functools.partial(_filters, ("float",), "cpu"),
    **{
        table.__name__: table
        for table in (
            copies, depthwise_gpu, depthwise_published, depthwise_cpu, depthwise_opencl,
            sparsifying, mlps, sparse24_linear, linear_gpu, linear_quantized, linear_cpu, semi_cpu,
        )
    },
}  # fmt: skip
