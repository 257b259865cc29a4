"""The tables of whole models: a sparse one's quality, and the times of `sweep=decode` and `sweep=vision`."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from docs.figures import page
from docs.figures.lookup import Absent
from runner.core.rows import as_json, grouped
from runner.report.text import duration, times_as_fast
from runner.results.runs import Results
from runner.system import cpu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 512  # in a batch
LICENCES = Path("/usr/share/common-licenses")  # Debian's


def quality() -> str:
    import torch
    import transformers

    from ops import sparsity

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    def batches(count: int, chapters: Sequence[str], licences: Sequence[str]) -> list[torch.Tensor]:
        """Half from Python's documentation, and half from licences."""
        texts = map(topics.__getitem__, chapters), ((LICENCES / name).read_text() for name in licences)
        tokens = (tokenizer(" ".join("".join(one).split()), return_tensors="pt").input_ids for one in texts)
        return list(torch.cat([one[0, : count * TOKENS // 2] for one in tokens]).view(count, 1, TOKENS))

    def loaded() -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).eval()

    @torch.no_grad()
    def perplexity(model: Any) -> str:
        losses = [model(one, labels=one, use_cache=False).loss.item() for one in judged]
        return f"{math.exp(sum(losses) / len(losses)):,.1f}"

    calibration = batches(16, ["types"], ["Apache-2.0", "MPL-2.0"])
    judged, lines = batches(8, ["execmodel", "objects", "exceptions"], ["GPL-3"]), []
    dense = perplexity(loaded())
    for name, config in (
        ("semi", sparsity.SemiSparseWeightConfig()),
        ("int8", sparsity.Int8SemiSparseConfig()),
        ("int4", sparsity.Int4SemiSparseConfig()),
    ):
        sparsity.apply_fake_sparsity(model := loaded())
        line = {"Config": f"`{name}`", "Dense": dense}
        line["By magnitude"] = perplexity(sparsity.sparsify_(model, config))
        model, start = loaded(), time.monotonic()
        sparsity.sparsify_(model, config, calibration=calibration)
        seconds = time.monotonic() - start
        lines.append(line | {"Calibrated": perplexity(model), "Calibration took": f"{seconds:.0f} s"})
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    return page.markdown(lines, [page.origin(cpu.name(), versions, 1)])


def timed(op: str, device: str, runs: Sequence[Results]) -> str:
    """A later run's rows win. Speed-ups are by `call_us`, which is what a user waits for."""
    found = {
        (row["variant"], as_json(row["shape"]), row["impl"]): (row, run)
        for run in runs
        for row in run.rows
        if row["op"] == op and row["device"].startswith(device)
    }
    if not found or any(row["status"] != "ok" for row, _ in found.values()):
        raise Absent(f"the runs have no row of {op} on {device}, or one that failed")
    origins = {
        page.origin(row["hardware"], {"torch": run.record["versions"]["torch"]}, row["repeats"])
        for row, run in found.values()
    }
    return page.markdown(TIMED[op]([row for row, _ in found.values()]), sorted(origins))


def _vision(rows: list[Any]) -> list[page.Line]:
    lines = []
    for (variant, model, layout), its in sorted(
        grouped(rows, lambda row: (row["variant"], row["shape"]["model"], row["shape"]["layout"])).items(),
        key=lambda pair: (pair[0][0] != "training", pair[0][1:]),
    ):
        impls = {row["impl"]: row for row in its}
        if not (plain := impls.pop("torch", None)):
            raise Absent(f"the runs have no row of torch for {model} in {layout}")
        line = {"Step": f"`{variant}`", "Model": f"`{model}`", "Layout": layout}
        line |= {
            "Batch": str(plain["shape"]["batch"]),
            "Dtype": plain["dtype"],
            "`torch`": duration(plain["call_us"]),
        }
        for name, row in sorted(impls.items(), reverse=True):
            line[f"`{name}`"] = times_as_fast(plain["call_us"] / row["call_us"])
            if row["clock"] != "wall":
                line[f"`{name}`, by `time_us`"] = times_as_fast(plain["time_us"] / row["time_us"])
        lines.append(line)
    blank = {heading: "" for line in lines for heading in line}
    return [blank | line for line in lines]


def _decode(rows: list[Any]) -> list[page.Line]:
    lines = []
    for (work, layers), its in grouped(
        rows, lambda row: (row["shape"]["work"], row["shape"]["layers"])
    ).items():
        times = {(row["variant"], row["impl"]): row["call_us"] for row in its}
        variants = list(dict.fromkeys(variant for variant, _ in times))
        line = {"Work": f"`{work}`", "Layers": str(layers), "`dense`": duration(times[variants[0], "dense"])}
        lines.append(
            line | {f"`{one}`": times_as_fast(times[one, "dense"] / times[one, "sparse"]) for one in variants}
        )
    return lines


TIMED = {"decode": _decode, "vision": _vision}
