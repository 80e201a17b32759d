import torch

from unireid.speed import explorer, inputs, scale, scoring, stage2

CPU = torch.device("cpu")


def test_the_explorers_benchmark_runs(monkeypatch):
    monkeypatch.setattr(explorer, "in_fresh_process", lambda work, *given: work(*given))
    monkeypatch.setattr(explorer, "ROUNDS", 2)
    result = explorer.measure(CPU, True, None, None)
    assert result.loc["gallery"].tolist() == [32, 320] and result.notna().all(axis=None)


def test_the_benchmarks_run(monkeypatch):
    for module in (scale, scoring):
        monkeypatch.setattr(module, "in_fresh_process", lambda work, *given: work(*given))
    monkeypatch.setattr(scale, "WORKERS", 1)
    monkeypatch.setattr(scale, "STEPS", 2)
    assert stage2.measure(CPU, tiny=True)["filling"].notna().tolist() == [False, False, False, True]
    assert scoring.measure(CPU, tiny=True).loc["mAP"].is_monotonic_decreasing
    assert scale.measure(CPU, tiny=True).notna().all(axis=None)
    assert inputs.measure(CPU, tiny=True)["read"].tolist() == 5 * [True, True, False]
