import pytest
import torch

from unireid import speed

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


def test_the_benchmark_of_stage_2_runs():
    assert speed.stage2(CPU, tiny=True)["filling"].notna().tolist() == [False, False, False, True]


def test_the_benchmark_of_scoring_runs(monkeypatch):
    monkeypatch.setattr(speed, "in_fresh_process", lambda work, *given: work(*given))
    assert speed.scoring(CPU, tiny=True).loc["mAP"].is_monotonic_decreasing
