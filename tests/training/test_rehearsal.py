import numpy as np
import pytest

import unireid
from tests.helpers import objective_of, same_weights
from unireid.training import Rehearsal, custom
from unireid.training.loop import train


@pytest.mark.slow
def test_rehearsal_adds_identity_to_the_same_captioned_batches(shared_study):
    unfrozen = shared_study.stage2(shared_study.stage1(), frozen=False, divide_from=None)
    plain, weak, strong = map(
        shared_study.train,
        [unfrozen, *(unfrozen.but(objective=custom(Rehearsal, weight=w)) for w in (0, 50))],
    )
    assert np.allclose(weak.losses[list(plain.losses)], plain.losses, rtol=1e-4)
    assert not np.allclose(strong.losses["identity"], weak.losses["identity"])


@pytest.mark.slow
def test_rehearsal_resumes_to_the_same_weights(shared_study, two_stage, tmp_path):
    arm = two_stage.arm.but(frozen=False, objective=custom(Rehearsal))

    def built():
        start = unireid.load(two_stage.start.folder / "model", "cpu")
        return objective_of(shared_study, arm, start)

    def stop(epoch):
        if epoch == 2:
            raise KeyboardInterrupt
        return {}

    train(whole := built(), tmp_path / "whole.pt")
    with pytest.raises(KeyboardInterrupt):
        train(built(), tmp_path / "cut.pt", validate=stop)
    train(resumed := built(), tmp_path / "cut.pt")
    assert same_weights(whole, resumed)
