from importlib import import_module

import pytest

from tests.helpers import ROOT
from tests.processes import FORKED, forks

pytestmark = pytest.mark.slow


@pytest.fixture
def script(monkeypatch):
    """Imports one, to run in this process."""

    def imported(name):
        monkeypatch.syspath_prepend(ROOT / "scripts")
        module = import_module(f"benchmark_{name}")
        monkeypatch.setattr(module, "in_fresh_process", lambda work, *given: work(*given))
        return module

    return imported


@pytest.mark.xdist_group("explorer")
def test_the_explorers_benchmark_runs(script, monkeypatch):
    monkeypatch.setattr(explorer := script("explorer"), "ROUNDS", 2)
    result = explorer.measure(True, None, None, "cpu")
    assert result.loc["gallery"].tolist() == [32, 320] and result.notna().all(axis=None)


@forks
def test_the_benchmark_of_large_sets_runs(script, monkeypatch):
    monkeypatch.setattr("unireid.data.loader.WORKERS", FORKED)
    monkeypatch.setattr(scale := script("scale"), "WORKERS", 1)
    monkeypatch.setattr(scale, "STEPS", 2)
    assert scale.measure(tiny=True).notna().all(axis=None)


def test_the_benchmark_of_inputs_runs(script):
    assert script("inputs").measure(tiny=True)["read"].tolist() == 5 * [True, True, False]
