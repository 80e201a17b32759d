import math

import pytest
import torch

from unireid import losses


def test_identity_losses_against_sums_by_hand():
    rows, people = torch.tensor([[1.0, 0], [0.6, 0.8], [-1, 0]]), torch.tensor([0, 0, 1])

    def contest(positive, *negatives):
        return -math.log(math.exp(positive) / sum(map(math.exp, (positive, *negatives))))

    assert losses.instance(rows, rows, people, tau=1)[0] == pytest.approx(
        (contest(1, -1) + contest(0.6, -1)) / 2
    )
    assert losses.augmentation(rows, rows, people, tau=1)[1] == pytest.approx(contest(1, -0.6))
    assert losses.centroid(rows, rows[::2], people, tau=1, smoothing=0)[1] == pytest.approx(
        contest(0.6, -0.6)
    )
    camera = losses.camera_centroid(rows, rows, people, people, tau=1)
    assert camera[0] == pytest.approx((contest(1, 0.6, -1) + contest(0.6, 1, -1)) / 2)
    assert losses.structure(rows, people, tau=1).mean() == pytest.approx(
        (contest(0.6, -1) + contest(0.6, -0.6)) / 2
    )
