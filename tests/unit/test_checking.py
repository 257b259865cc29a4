import pytest
import torch

import runner
from tests.support.command import quickly


@pytest.fixture(scope="module")
def wrong(tmp_path_factory, device):
    return quickly(tmp_path_factory.mktemp("wrong"), "op=wrong", device=device)


@pytest.mark.parametrize(
    ("impl", "words"),
    [
        ("one_bad_element", ["output[617, 283] is", "expected", "tolerance", "1 of 1,000,000"]),
        ("nan", ["output[3, 4] is nan"]),
        ("shape", ["shape [1000000], expected [1000, 1000]"]),
        ("dtype", ["torch.float64, expected torch.float32"]),
        ("nothing", ["None, expected a tensor"]),
        ("zeros", ["is 0, expected", "300 of 300"]),
        ("changed_input", ["changed argument 0", "inplace"]),
        ("transposed_input", ["changed argument 0"]),
        ("cached", ["fresh inputs"]),
        ("cached_by_address", ["fresh inputs"]),
        ("unwritten", ["expected"]),
        ("last_row_unwritten", ["output[999, "]),
        ("skips_the_zeros", ["expected 0"]),
        ("ten_calls", ["in a timed call"]),
        ("ten_calls_per_setup", ["in a timed call"]),
        ("wrong_gradient", ["gradient 0["]),
        ("only_the_mask", ["expected"]),
        ("drops_small_values", ["is 0, expected"]),
        ("writes_part", ["44 of 300"]),
        ("frozen_weights", ["gradient 0 is None"]),
        ("no_gradient", ["gradient 0 is None"]),
    ],
)
def test_wrong_code_gets_a_reason_and_no_time(wrong, impl, words):
    row = wrong.row(impl)
    assert row["status"] == "wrong"
    assert [word for word in words if word not in row["reason"]] == [], row["reason"]
    assert row[["time_us", "call_us", "speedup", "gb_per_s"]].isna().all()
    assert row["reason"] in wrong.out


def test_right_code_beside_it_is_still_timed(wrong):
    right = wrong.rows.query("impl.str.endswith('right')")
    assert list(right["status"]) == ["ok"] * 9
    assert (right["time_us"] > 0).all()
    assert wrong.code == 1


@pytest.mark.parametrize(
    ("impl", "words"), [("all_nan", "only NaN"), ("vague_check", "must return True, False")]
)
def test_a_result_that_cannot_be_judged_is_an_error(wrong, impl, words):
    assert wrong.row(impl)["status"] == "error"
    assert words in wrong.row(impl)["reason"]


def test_one_impls_global_settings_do_not_reach_another(wrong):
    assert wrong.row("minds")[["status", "reason"]].tolist() == ["ok", ""]


def test_inputs_that_cannot_be_varied_are_noted(wrong):
    assert "cached" not in wrong.row("minds")["notes"] + wrong.row("also_right")["notes"]
    rows = runner.bench({"a": torch.neg}, args=torch.arange(9), timing="quick").rows
    assert "a cached result could pass" in rows["notes"][0]


def test_honest_rounding_passes_with_no_tuning(tmp_path, device):
    outcome = quickly(tmp_path, "op=honest", "timing.iters=1", "timing.warmup=0", device=device)
    outcome.assert_all_ok()
    assert len(outcome.rows) == 17 * 3
