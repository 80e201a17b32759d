import pytest
import torch

from unireid import UserError
from unireid.training import Rehearsal, Stage1Objective, Stage2Objective, custom


def pair_loss(self, image, text, person):
    return 2 * Stage2Objective.pair_loss(self, image, text, person)


def by_pairs(objective, batch):
    return objective.pair_loss(batch)


@pytest.mark.parametrize(
    ("base", "methods", "cause"),
    [
        (Stage1Objective, {"pair_loss": pair_loss}, "`pair_loss`, which this objective never calls"),
        (Stage2Objective, {"side_terms": pair_loss}, "`side_terms`"),
        (Stage2Objective, {"pair_los": pair_loss}, "Did you mean `pair_loss`"),
        (
            Rehearsal,
            {"pair_loss": pair_loss, "forward": lambda *_: {}, "start_epoch": lambda *_: {}},
            "`pair_loss`",
        ),
    ],
)
def test_an_override_that_is_never_called_is_refused(base, methods, cause):
    with pytest.raises(UserError, match=cause):
        custom(type("Mine", (base,), methods))


@pytest.mark.parametrize(
    ("base", "methods"),
    [
        (Rehearsal, {"pair_loss": pair_loss, "weight": lambda *_: 1, "see": lambda *_: 1}),
        (Stage1Objective, {"pair_loss": pair_loss, "forward": torch.no_grad()(by_pairs)}),
        (Stage1Objective, {"pair_loss": pair_loss, "forward": lambda self, batch: by_pairs(self, batch)}),
        (Stage1Objective, {"identity_terms": pair_loss, "describe": lambda self: "for my own use"}),
    ],
)
def test_one_that_is_called_in_any_way_is_taken(base, methods):
    assert custom(type("Mine", (base,), methods)).name == "Mine"
