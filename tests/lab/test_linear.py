import pandas as pd
import pytest
import torch

from unireid.lab import linear
from unireid.metrics import evaluate


def test_all_seeds_at_once_score_as_the_library_scores_each():
    gallery = torch.randn(3, 20, 3, 8, generator=torch.Generator().manual_seed(0))
    queries, person = gallery.mean(dim=2).roll(1, -1) + gallery[:, :, 0], torch.arange(20)
    each = [
        evaluate(q, g.flatten(0, 1), person, person.repeat_interleave(3)).map
        for q, g in zip(queries, gallery, strict=True)
    ]
    assert linear.mean_ap(queries, gallery).tolist() == pytest.approx(each, abs=1e-3)


@pytest.mark.slow
def test_the_map_sees_both_signs_where_the_cosine_sees_neither():
    cells = linear.cells(linear.sweep([0.4], [0, 1], [0, 1], seeds=3))
    assert cells.loc[(0.4, 1, 0), "i2i"] > 20 and cells.loc[(0.4, 0, 1), "i2i"] < -10
    assert cells["cosine"].abs().max() < 0.1
    assert (
        cells.xs(0, level="gap")["transfer"].min() > 0.95 > 0.8 > cells.xs(1, level="gap")["transfer"].max()
    )


def test_the_rule_names_the_level_above_which_freezing_never_hurt():
    cells = pd.DataFrame({"transfer": [0.5, 0.6, 0.8, 0.9, 1], "i2i": [-9, -5, 4, -1, 8]})
    assert linear.rule(cells) == pytest.approx((0.9, 0.75))
