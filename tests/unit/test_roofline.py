from types import SimpleNamespace

import pytest

from runner.system import load
from runner.worker import ceilings


@pytest.mark.parametrize(("busy", "later"), [(False, 1), (True, 2)])
def test_a_ceiling_from_a_busy_machine_is_measured_again_later(tmp_path, monkeypatch, busy, later):
    monkeypatch.setenv("OPSWEEP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(load.LoadMeter, "was_busy", lambda self: busy)
    timer, figures = SimpleNamespace(device=SimpleNamespace(is_shared=lambda: False)), iter([1, 2])

    def in_a_new_worker(now):
        monkeypatch.setattr(ceilings, "time", SimpleNamespace(time=lambda: now))
        return ceilings.Ceilings(stores=True)._find(timer, "machine", "copy", figures.__next__)

    assert [in_a_new_worker(now) for now in (0, 1, ceilings.BUSY_FIGURE_S + 1)] == [1, 1, later]
