"""A change that moves these losses by more than rounding changes what published results mean.

If that is intended, `python -m tests.training.test_stored_losses` stores the new ones.
"""

import json
import tempfile
from pathlib import Path

import pytest

from tests.helpers import golden, smoke_study
from tests.training.test_caching import last_blocks_arm
from unireid.training import Rehearsal, custom

KINDS = ["retext", "dynamix", "frozen", "unfrozen", "joint", "branch", "rehearsal", "last blocks"]


def losses(study, kind):
    """Each term's mean over the run. They are in fp32, since only some CPUs take bf16."""
    exact = {"precision": "fp32"}
    first = study.stage1(**exact)
    second = study.stage2(first, **exact)
    arms = {
        "retext": first,
        "dynamix": study.dynamix(**exact),
        "frozen": second,
        "unfrozen": second.but(frozen=False),
        "joint": study.joint(first, **exact),
        "branch": second.but(heads={"branch": 1}),
        "rehearsal": second.but(frozen=False, objective=custom(Rehearsal)),
        "last blocks": last_blocks_arm(study, "retext"),
    }
    return study.train(arms[kind]).losses.mean().to_dict()


@pytest.mark.parametrize("kind", KINDS)
def test_smokes_losses_are_the_stored_ones(shared_study, kind):
    assert losses(shared_study, kind) == pytest.approx(golden("smoke_losses")[kind], rel=2e-3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as out:
        study = smoke_study(out)
        found = {kind: losses(study, kind) for kind in KINDS}
    (Path(__file__).parents[1] / "golden/smoke_losses.json").write_text(json.dumps(found, indent=1) + "\n")
