import json
import sys

import pytest

import runner
from runner import UsageError
from runner.execution import preflight
from tests.support.command import PROJECT, opsweep
from tests.support.opencl import opencl_device
from tests.support.planning import planned, present

pytestmark = pytest.mark.xdist_group("opencl")


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    opencl_device()
    project = PROJECT.with_name("opencl")
    return opsweep(tmp_path_factory.mktemp("opencl"), "--config-dir", project, "sweep=opencl")


def impls(*words):
    return [impl.name for impl in planned(*words).cases[0].impls]


def test_each_variant_of_the_built_in_op_runs_in_both_layouts(sweep):
    rows = sweep.rows.query("op == 'depthwise'")
    assert set(zip(rows["device"], rows["impl"], rows["status"], strict=True)) == {("opencl", "opencl", "ok")}
    layouts = [json.loads(shape)["layout"] for shape in rows["shape"]]
    assert len(set(zip(rows["variant"], layouts, strict=True))) == 6
    assert set(rows["hardware"]) == {opencl_device().hardware}


def test_a_users_kernel_is_checked_and_timed_with_hot_and_cold_caches(sweep):
    rows = sweep.rows.query("impl == 'honest'")
    assert rows[["status", "max_error"]].values.tolist() == [["ok", 0]] * 2
    assert [json.loads(params)["cache"] for params in rows["params"]] == ["hot", "cold"]


def test_host_time_is_in_call_us_alone(sweep):
    [row] = runner.load(sweep.run, repeats=True).query("impl == 'slow_host'").to_dict("records")
    assert row["call_us"] > 5000 > 2 * min(row["raw_us"]) > 0


def test_an_impl_that_waits_finishes_and_is_marked(sweep):
    assert "it waits for the device" in sweep.row("waits")["notes"]


@pytest.mark.parametrize(
    ("impl", "status", "words"),
    [
        ("unwritten", "wrong", "output[255] is nan"),
        ("own_queue", "error", "only case.queue is timed"),
        ("on_host", "error", "must return pyopencl Arrays"),
        ("torch", "skipped", "it would run on the host"),
    ],
)
def test_what_did_not_run_on_the_queue_gets_no_time(sweep, impl, status, words):
    row = sweep.row(impl)
    assert (row["status"], words in row["reason"]) == (status, True), row["reason"]


def test_the_roofline_is_the_devices_own_copy_and_no_matrix_rate(sweep):
    ceilings = json.loads((sweep.run / "run.json").read_text())["ceilings"]
    assert {name: set(its) for name, its in ceilings.items()} == {
        "opencl": {"copy_gb_per_s", "floor_us", "cache_bytes"}
    }
    row = sweep.row("waits")
    assert row["roof_fraction"] == pytest.approx(row["gb_per_s"] / ceilings["opencl"]["copy_gb_per_s"])


def test_a_number_beyond_the_last_device_is_left_out_with_the_names(sweep):
    assert "device=opencl:99: there is no such device; opencl:0 is " in sweep.err
    assert "measuring on opencl only" in sweep.err


def test_without_pyopencl_it_is_an_error_alone_and_left_out_beside_another(monkeypatch, said):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    monkeypatch.delitem(sys.modules, "runner.worker.devices.opencl", raising=False)
    monkeypatch.delattr("runner.worker.devices.opencl", raising=False)
    with pytest.raises(UsageError, match="device=opencl: pyopencl is not installed: pip install"):
        present("opencl")
    assert present("cpu,opencl") == ["cpu"]
    assert said[-1].endswith("`opencl` extra); measuring on cpu only")


def test_without_a_platform_the_error_has_the_cure(monkeypatch):
    cl = pytest.importorskip("pyopencl")

    def no_platform():
        raise cl.LogicError("clGetPlatformIDs failed: PLATFORM_NOT_FOUND_KHR")

    monkeypatch.setattr(cl, "get_platforms", no_platform)
    with pytest.raises(UsageError, match=r"no OpenCL device was found: .*pocl-opencl-icd"):
        present("opencl")


def test_auto_does_not_take_opencl():
    assert "opencl" not in {case.device.name for case in planned("op=depthwise").cases}


def test_opencl_and_the_other_devices_have_rows_for_each_others_impls_only_when_named():
    assert impls("op=depthwise", "device=opencl:1") == ["opencl"]
    assert "opencl" not in impls("op=depthwise", "device=cpu")
    assert impls("op=depthwise", "device=cpu", "impl=opencl,torch") == ["opencl", "torch"]


def test_an_op_with_no_impl_for_opencl_is_skipped_with_the_reason():
    case = planned("op=softmax", "device=opencl").cases[0]
    assert preflight.unmet_need(case, case.impls[0], bool).startswith("it would run on the host")
