import pytest

from tests.support.command import quickly, write


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, device):
    return quickly(
        tmp_path_factory.mktemp("faults"), "op=faults", "timing.timeout_s=1", device=device, isolate=True
    )


@pytest.mark.parametrize(
    ("impl", "status", "words"),
    [
        ("raises", "error", "ValueError: no such [bold]luck[/red]"),
        ("segfaults", "crash", "SIGSEGV"),
        ("segfaults_while_timed", "crash", "SIGSEGV"),
        ("exits", "error", "sys.exit(0)"),
        ("exits_at_once", "crash", "exited with status 0"),
        ("hangs", "timeout", "timing.timeout_s"),
        ("runs_out_of_memory", "oom", "memory"),
    ],
)
def test_a_fault_has_its_own_status_and_reason(sweep, impl, status, words):
    row = sweep.row(impl)
    assert row["status"] == status
    assert words in row["reason"]
    assert words in sweep.out


def test_the_other_impls_and_later_cases_are_still_measured(sweep):
    assert list(sweep.rows.query("impl.str.endswith('right')")["status"]) == ["ok"] * 3
    assert sweep.row("also_right")["baseline"] == "right"
    assert sweep.code == 1


def test_compiling_and_importing_do_not_count_towards_the_timeout(sweep):
    assert sweep.row("compiles_slowly")["status"] == "ok"


def test_what_an_impl_prints_goes_to_the_log(sweep):
    assert sweep.row("prints")["status"] == "ok"
    assert "chatter" not in sweep.out + sweep.err
    assert "\x1b" not in sweep.out
    log = (sweep.run / "worker.log").read_bytes()
    assert b"chatter" in log
    assert b"in segfaults" in log


def test_a_baseline_that_cannot_run_in_float64_asks_for_a_reference(sweep):
    rows = sweep.rows.query("variant == 'no_float64'")
    assert list(rows["status"]) == ["error", "error"]
    assert rows["reason"].str.contains("float64 is not supported.*`reference:`").all()


def test_cuda_faults_are_named(sweep, device):
    if device == "cpu":
        assert sweep.row("poisons_cuda")["reason"] == "it needs the device cuda"
        return
    assert sweep.row("poisons_cuda")["status"] == "error"
    assert "waits for the device" in sweep.row("synchronises")["notes"]
    assert sweep.row("strays")["time_us"] > 10 * sweep.row("also_right")["time_us"]
    assert "stream" not in sweep.row("also_right")["notes"]
    assert "waits" not in sweep.row("also_right")["notes"]


def test_a_reference_that_crashes_on_a_probe_costs_the_probes_and_no_row(tmp_path):
    module = "import os\ndef root(x):\n    return x.sqrt() if x.min() >= 0 else os.abort()"
    op = "inputs: [{size: [9], distribution: uniform}]\nimpls: {mine: roots.root}"
    outcome = quickly(
        write(tmp_path, {"op/root.yaml": op, "roots.py": module}), "op=root", config=tmp_path, isolate=True
    )
    outcome.assert_all_ok()
    assert "crashed on a probe" in outcome.row("mine")["notes"]
