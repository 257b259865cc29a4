import json
import re
from types import SimpleNamespace

import pytest
import torch

from ops.embeddings.merge import bench
from runner.config import shapes
from runner.config.catalog import Catalog
from tests.support.command import opsweep, quickly


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, device):
    return opsweep(
        tmp_path_factory.mktemp("smoke"), "sweep=smoke", "dtype=half", "timing.iters=1", f"device={device}"
    )


def figures(row):
    return json.loads(row["metrics"])


def merges(sweep, variant, wire, impl="numba"):
    rows = sweep.rows.query("op == 'merge' and variant == @variant and impl == @impl")
    [row] = rows[rows["shape"].str.contains(wire)].to_dict("records")
    return row


def test_every_op_variant_and_rival_is_right_or_says_why_it_cannot_run(sweep):
    assert sweep.code == 0, sweep.out
    measured = sweep.rows.query("status == 'ok'")
    assert set(measured["op"]) >= {
        "hbc",
        "quantize",
        "tbe",
        "merge",
        "p2p",
        "depthwise",
        "sp24",
        "sp24_mlp",
        "sparse_linear",
    }
    ours = sweep.rows.query("impl == 'numba' and status != 'ok'")
    assert list(ours["reason"]) == ["fused output needs int8 or int4 on the wire"]
    assert merges(sweep, "p2p_fused_tbe", "int4", "fbgemm")["status"] == "skipped"


def test_a_merge_reports_its_elements_and_bytes_and_that_sources_share_a_device(sweep):
    row = merges(sweep, "p2p_quant", "int4")
    found = figures(row)
    assert (found["elements"], found["elements_per_source"], found["output_bytes"]) == (768, 384, 1536)
    assert found["link_bytes"] + found["local_bytes"] == 2 * 8 * 3 * (16 // 2 + 4)
    assert found["elements_per_s"] == pytest.approx(768 / row["time_us"] * 1e6)
    if row["device"] == "cpu" or torch.cuda.device_count() == 1:
        assert found["link_bytes"] == 0
        assert "sources share a device" in row["notes"]
    assert "per source" in sweep.out


def test_copy_bandwidth_is_shown_as_a_matrix(sweep, device):
    matrix = sweep.out[sweep.out.index(f"p2p half {device} megabytes=1") :].split("\n\n")[0]
    ends = ["host", *range(min(8, torch.cuda.device_count()) if device == "cuda" else 0)]
    assert re.findall(r"src=(\w+)", matrix) == list(map(str, ends))
    lines = re.findall(r"dst=(\w+) +(.*)", matrix)
    assert [(end, len(rates.split())) for end, rates in lines] == [(str(end), len(ends)) for end in ends]


def test_the_merges_options_change_what_arrives(tmp_path, device):
    options = [
        "shape.all_to_one_only=true,false",
        "shape.skip_dequantization=true,false",
        "shape.dst_device=0,cpu",
    ]
    chosen = ["variant=p2p_quant", "shape=tiny", "shape.wire=INT8", "shape.sources=3", "timing.iters=1"]
    outcome = quickly(tmp_path, "op=merge", *chosen, *options, device=device)
    assert outcome.code == 0
    for row in outcome.rows.query("impl == 'numba'").to_dict("records"):
        shape = json.loads(row["shape"])
        assert figures(row)["output_bytes"] == 3 * 8 * 3 * (24 if shape["skip_dequantization"] else 32)
        if device == "cuda" and shape["dst_device"] == "cpu":
            assert figures(row)["link_bytes"] == 3 * 8 * 3 * 24


def test_the_merge_sweep_is_fbgemms_grid_with_its_cap(tmp_path):
    catalog = Catalog([])
    grid = [shape for shape, _ in shapes.expand(catalog.read("shape/merge", "grid"), {})]
    for sources, kept in {1: 94, 2: 97, 4: 99, 8: 100}.items():
        fields = catalog.read("op", "merge")["fields"] | {"sources": sources}
        cases = [
            SimpleNamespace(variant="p2p", shape=fields | one, device=torch.device("cpu")) for one in grid
        ]
        assert [bench.skip(case) for case in cases].count(None) == kept
    assert "timeout_s: 600" in opsweep(tmp_path, "sweep=merge", "--cfg", "job").out
