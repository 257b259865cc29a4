import json
import pickle

import numpy as np
import pytest
import torch

from tests.support.command import quickly, write


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, device):
    return quickly(tmp_path_factory.mktemp("contract"), "op=contract", "threads=1", device=device)


@pytest.mark.parametrize("variant", ["described", "function"])
def test_inputs_are_made_as_the_file_says(sweep, variant):
    assert sweep.row("only", variant=variant)[["status", "reason"]].tolist() == ["ok", ""]


@pytest.mark.parametrize("impl", ["packed", "takes_arguments", "checked", "tolerant", "own_reference"])
def test_the_innermost_key_decides_what_is_called_and_what_is_right(sweep, impl):
    assert sweep.row(impl)[["status", "reason"]].tolist() == ["ok", ""]


def test_each_value_of_a_parameter_is_a_row(sweep):
    tuned = sweep.rows.query("impl == 'tuned'")
    params = [json.loads(text) for text in tuned["params"]]
    assert [(one["block"], one["impl.threads"], one["threads"]) for one in params] == [
        (1, 128, 1),
        (2, 128, 1),
    ]
    assert [json.loads(text) for text in tuned["metrics"]] == [{"cells": 300, "block": n} for n in (1, 2)]


def test_rates_come_from_the_counts_and_speedups_from_the_baseline(sweep):
    row = sweep.row("plain")
    assert row["gb_per_s"] == pytest.approx(6000 / row["time_us"] / 1e3)
    assert row["tflop_per_s"] == pytest.approx(500 / row["time_us"] / 1e6)
    assert (row["speedup"], sweep.row("packed")["baseline"]) == (1, "plain")
    assert 1200 <= row["peak_bytes"] < 2048


def test_bytes_are_inputs_plus_outputs_unless_stated(sweep):
    row = sweep.row("torch", variant="several")
    assert row["gb_per_s"] * row["time_us"] * 1e3 == pytest.approx(300 * (4 + 4 + 8))


@pytest.mark.parametrize(
    ("impl", "reason"),
    [
        ("skips", "not for 6 rows"),
        ("absent", "no_such_peer is not installed: pip install no_such_peer"),
        ("only_half", "it needs the dtype half"),
    ],
)
def test_a_skipped_impl_says_why(sweep, impl, reason):
    assert sweep.row(impl)[["status", "reason"]].tolist() == ["skipped", reason]
    assert reason in sweep.out


def test_an_in_place_op_is_judged_by_what_it_writes(sweep):
    statuses = sweep.rows.query("variant == 'inplace'").set_index("impl")["status"].to_dict()
    assert statuses == {"halve": "ok", "halve_and_return": "ok", "forgets": "wrong"}


def test_every_output_is_checked(sweep):
    assert sweep.row("descending")["reason"].startswith("output 0[")


def test_many_impls_still_fit_100_columns(sweep):
    table = sweep.out.split("\n\n")[0]
    assert max(map(len, table.splitlines())) <= 100
    assert "own_reference" in table


def test_what_is_not_a_default_runs_only_when_named(sweep, tmp_path):
    assert "unnamed" not in {*sweep.rows["impl"], *sweep.rows["variant"]}
    named = quickly(tmp_path, "op=contract", "variant=keys,unnamed", "impl=unnamed,only", "timing.iters=9")
    assert named.rows[["variant", "impl", "samples"]].values.tolist() == [
        ["keys", "unnamed", 9],
        ["unnamed", "only", 9],
    ]


def test_a_yardstick_never_wins_and_cudnns_switches_last_for_one_case(tmp_path):
    op = """
        inputs: [{size: [9]}]
        reference: torch.clone
        impls: {slow: {setup: switches.slow}, copy: {call: torch.clone, yardstick: true}}
    """
    module = """
        import time, torch

        seen = set()

        def slow(case, x):
            assert torch.backends.cudnn.benchmark == (case.dtype in seen)  # set only when made again
            seen.add(case.dtype)
            torch.backends.cudnn.benchmark = True
            return lambda: time.sleep(0.001) or x.clone()
    """
    write(tmp_path, {"op/switches.yaml": op, "switches.py": module})
    outcome = quickly(tmp_path, "--config-dir=.", "op=switches", "dtype=half,float")
    outcome.assert_all_ok()
    assert list(outcome.rows["verdict"] == "yardstick") == [False, True] * 2
    assert "slower" not in set(outcome.rows["verdict"])


def test_each_thread_count_and_cache_mode_is_a_row(tmp_path):
    op = "inputs: [{size: [9]}, {value: '${threads}'}]\nimpls: {only: contract.threads_used}"
    write(tmp_path, {"op/threads.yaml": op})
    swept = ["threads=1,2", "timing.cache=hot,cold", "timing.iters=2"]
    outcome = quickly(tmp_path, "--config-dir=.", "op=threads", *swept)
    outcome.assert_all_ok()
    assert outcome.rows["params"].nunique() == 4


@pytest.mark.gpu
def test_a_cuda_graph_is_checked_and_timed(tmp_path):
    outcome = quickly(
        tmp_path, "op=hbc", "dtype=half", "impl=numba,torch", "timing.cuda_graph=true", device="cuda"
    )
    outcome.assert_all_ok()
    assert all(json.loads(params)["cuda_graph"] for params in outcome.rows["params"])


@pytest.mark.gpu
def test_an_impl_that_cannot_be_captured_costs_its_own_row(tmp_path):
    chosen = ["variant=faulty", "impl=right,synchronises,also_right", "timing.cuda_graph=true"]
    outcome = quickly(tmp_path, "op=faults", *chosen, device="cuda", isolate=True)
    assert list(outcome.rows["status"]) == ["ok", "error", "ok"]


def test_a_slow_call_without_a_warm_up_is_not_batched_into_a_timeout(tmp_path):
    quickly(tmp_path, "op=dawdle", "timing.warmup=0", "timing.timeout_s=5", isolate=True).assert_all_ok()


LOADS = """
    inputs: [{file: data/x.npy}, {file: data/rest.pt, key: ids}]
    impls: {only: loaded.check}
"""
CHECKS = """
    import torch

    def check(x, ids):
        assert (x[1] / x[0], ids.tolist(), ids.dtype) == (2, [2, 0], torch.int64)
        return x[ids]
"""


def test_inputs_load_from_files_beside_the_yaml(tmp_path):
    config = write(tmp_path / "config", {"op/loaded.yaml": LOADS, "loaded.py": CHECKS, "data/x.npy": b""})
    np.save(config / "data/x.npy", np.array([1.0, 2.0, 4.0], dtype=">f8"))
    torch.save({"ids": torch.tensor([2, 0]), "other": torch.ones(1)}, config / "data/rest.pt")
    quickly(tmp_path, "op=loaded", "dtype=half", config=config).assert_all_ok()


class MakesAFile:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize("name", ["x.pt", "x.npy"])
def test_a_pickle_is_refused_and_not_run(tmp_path, name):
    write(tmp_path, {"op/loaded.yaml": f"inputs: [{{file: {name}}}]\nimpls: {{only: torch.neg}}"})
    if name == "x.pt":
        torch.save(MakesAFile(), tmp_path / name, pickle_module=pickle)
    else:
        np.save(tmp_path / name, np.array([MakesAFile()]), allow_pickle=True)
    quickly(tmp_path, "op=loaded", config=tmp_path).assert_refused(name, "pickled objects")
    assert not (tmp_path / "unpickled").exists()
