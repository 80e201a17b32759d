"""Notebook 08's linear world."""

from types import SimpleNamespace

import pytest
import torch

from tests.notebooks.cells import run_cells
from unireid.metrics import evaluate

TRIAL = SimpleNamespace(profile=SimpleNamespace(trial=True))


def test_all_worlds_at_once_score_as_the_library_scores_each():
    images = torch.randn(3, 20, 4, 8, generator=torch.Generator().manual_seed(0))
    queries, person = images[:, :, 0] + images[:, :, 1], torch.arange(20)
    each = [
        evaluate(query, own[:, 1:].flatten(0, 1), person, person.repeat_interleave(3)).map
        for query, own in zip(queries, images, strict=True)
    ]
    mean_ap = run_cells("08", "def mean_ap")["mean_ap"]
    assert mean_ap(queries, images, torch.eye(8).repeat(3, 1, 1)) == pytest.approx(each, abs=1e-3)


@pytest.mark.slow
def test_the_map_sees_both_signs_where_the_cosine_sees_neither():
    parts = [
        "WORLDS =",
        "class World",
        "def descend",
        "def mean_ap",
        "def linear_stage1",
        "def sweep",
        "cells =",
    ]
    names = run_cells("08", *parts, study=TRIAL)
    cells, starts = names["cells"], names["worlds"].query("step == 0").groupby("arm")["t2i"]
    assert cells.loc[(0.4, 1, 0), "gain"] > 20 and cells.loc[(0.4, 0, 1), "gain"] < -10
    assert cells["cosine"].abs().max() < 0.1
    transfer = cells["transfer"].groupby("gap")
    assert transfer.min()[0] > 0.9 > 0.8 > transfer.max()[1]
    assert starts.get_group("frozen").tolist() == starts.get_group("unfrozen").tolist()
