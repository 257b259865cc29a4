"""A project that has a package named `ops`, as opsweep has."""

import pytest

from tests.support.command import opsweep, quickly, spawned, write

MINE = "inputs: [{size: [4]}]\nimpls: {torch: torch.neg, mine: ops.flip.neg}"
FLIP = "def neg(x):\n    return -x"


@pytest.mark.parametrize("files", [{"ops/__init__.py": ""}, {}], ids=["package", "namespace"])
def test_a_config_folders_package_wins_for_its_own_ops(tmp_path, files):
    config = write(tmp_path / "config", {"op/mine.yaml": MINE, "ops/flip.py": FLIP} | files)
    quickly(tmp_path, "op=mine", config=config, isolate=True).assert_all_ok()
    quickly(tmp_path, "op=hbc", config=config).assert_refused("hbc.yaml", "clashes", str(config))


def test_a_package_in_the_working_folder_wins_and_still_does_on_resume(tmp_path):
    write(tmp_path, {"conf/op/mine.yaml": MINE, "ops/__init__.py": "", "ops/flip.py": FLIP})
    spawned(tmp_path, "op=hbc").assert_refused("clashes", str(tmp_path))
    assert spawned(tmp_path, "-cd", "conf", "op=mine", "device=cpu", "timing=quick", "out=run").code == 0
    (tmp_path / "run" / "rows.jsonl").write_text("")
    resumed = opsweep(tmp_path / "conf", "resume", "../run", isolate=True)
    assert (resumed.code, "mine" in resumed.out) == (0, True), resumed.err


def test_a_folder_of_scripts_that_is_not_on_the_path_clashes_with_nothing(tmp_path):
    write(tmp_path, {"ops/deploy.py": ""})
    opsweep(tmp_path, "op=hbc", "shape=tiny", "impl=torch", "dtype=float", "timing.iters=1").assert_all_ok()
