import pytest
import torch

from tests.processes import FORKED, forks
from unireid.speed import explorer, inputs, scale, scoring, stage2

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    for module in (explorer, scale, scoring):
        monkeypatch.setattr(module, "in_fresh_process", lambda work, *given: work(*given))


@pytest.mark.xdist_group("explorer")
def test_the_explorers_benchmark_runs(monkeypatch):
    monkeypatch.setattr(explorer, "ROUNDS", 2)
    result = explorer.measure(CPU, True, None, None)
    assert result.loc["gallery"].tolist() == [32, 320] and result.notna().all(axis=None)


def test_the_benchmark_of_stage_2_runs():
    assert stage2.measure(CPU, tiny=True)["filling"].notna().tolist() == [False, False, False, True]


def test_the_benchmark_of_scoring_runs():
    assert scoring.measure(CPU, tiny=True).loc["mAP"].is_monotonic_decreasing


@forks
def test_the_benchmark_of_large_sets_runs(monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "get_context", lambda _: FORKED)  # for the loader's worker
    monkeypatch.setattr(scale, "WORKERS", 1)
    monkeypatch.setattr(scale, "STEPS", 2)
    assert scale.measure(CPU, tiny=True).notna().all(axis=None)


def test_the_benchmark_of_inputs_runs():
    assert inputs.measure(CPU, tiny=True)["read"].tolist() == 5 * [True, True, False]
