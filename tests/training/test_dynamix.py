import numpy as np
import torch
from torch.nn.functional import normalize

from tests.helpers import objective_of
from unireid.training.dynamix import DROPPED, medium_partners, moved_centroids, plan_partners, relabelled
from unireid.training.recipes import DynaMix

AXES = torch.eye(4)


def test_relabelling_keeps_moves_and_drops():
    labels = relabelled(AXES[[0, 1, 3, 2]], np.array([0, 0, 0, 0]), AXES[:3], np.array([0, 0, 1]), DynaMix())
    assert labels.tolist() == [0, 1, DROPPED, DROPPED]  # The last fits an identity, but of another video.


def test_relabelling_merges_chains_within_one_video():
    angles = torch.tensor([0, 0.9, 1.8, 0])  # Neighbours have a cosine of 0.62, and the ends one below 0.
    centroids = torch.stack([angles.cos(), angles.sin()], dim=1)
    assert relabelled(centroids, np.arange(4), centroids, np.array([0, 0, 0, 1]), DynaMix()).tolist() == [
        0,
        0,
        0,
        3,
    ]


def test_centroids_blend_in_the_new_mean():
    moved = moved_centroids(AXES[:2], 5 * AXES[2:], torch.tensor([0, 0]), keep=0.3)
    torch.testing.assert_close(moved, normalize(torch.tensor([[0.3, 0, 0.35, 0.35], [0, 1, 0, 0]]), dim=1))


def test_partners_are_distinct_and_of_medium_similarity():
    assert sorted(medium_partners(np.array([[0.9, 0.5, 0.45, 0.1, 0.8]] * 2))) == [1, 2]


def test_a_partner_rests_before_it_returns():
    centroids = normalize(torch.randn(40, 4, generator=torch.Generator().manual_seed(0)), dim=1)
    plan = plan_partners(
        AXES[:2].expand(12, 2, 4), centroids, np.arange(10, 40), DynaMix(rest=3), np.random.default_rng(0)
    )
    assert plan.min() >= 10
    assert all(len(set(plan[step : step + 4].flat)) == 8 for step in range(9))


def test_an_epoch_embeds_few_pictures_and_its_batches_mix_both_kinds(shared_study):
    arm = shared_study.dynamix(dynamix={"pictures": 2})
    objective, embedded = objective_of(shared_study, arm), []
    objective.model.image.register_forward_pre_hook(
        lambda tower, given: None if tower.training else embedded.extend(given[0])
    )
    objective.start_epoch(0)
    assert len(embedded) == 2 * objective.tracks.people
    batch = objective.batches[0, 0]
    assert batch["side_person"].unique(return_counts=True)[1].tolist() == [2] * 4
    assert {"camera", "single_instance", "single_augmentation", "single_centroid"} <= set(objective(batch))
    assert objective.model.text is None


def test_equal_towers_embed_a_picture_alike_in_both_parts(shared_study):
    objective = objective_of(shared_study, shared_study.dynamix())
    objective.start_epoch(0)
    batch, pairs = objective.batches[0, 0], []
    batch["side_clean"] //= 2  # another domain
    batch |= {"pixels": batch["clean"], "side_pixels": batch["side_clean"]}
    objective.identity_terms = lambda online, momentum, _: pairs.append((online, momentum)) or {}
    objective.side_terms = lambda _, online, momentum: pairs.append((online, momentum)) or {}
    objective.train()(batch)
    assert len(pairs) == 2
    for online, momentum in pairs:
        torch.testing.assert_close(online, momentum)
