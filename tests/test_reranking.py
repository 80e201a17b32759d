"""golden/reranking.json holds what Zhong et al.'s own code gave for `sample`, from Euclidean distances."""

import numpy as np
import pytest
import torch

from tests.helpers import golden
from unireid import reranking
from unireid.metrics import evaluate, threshold


def sample(queries=60, gallery=300):
    rng = np.random.RandomState(0)
    centres, who = rng.standard_normal((25, 16)), np.arange(queries + gallery) % 25
    rows = centres[who] + 0.9 * rng.standard_normal((len(who), 16))
    rows = (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)
    cameras = rng.randint(3, size=len(who))
    return [side for both in (rows, who, cameras) for side in (both[:queries], both[queries:])]


@pytest.mark.parametrize("chunk", [7, 512])
def test_it_gives_the_official_codes_ranking(chunk, monkeypatch):
    monkeypatch.setattr(reranking, "BLOCK", 360 * chunk)
    scores = evaluate(*sample(), rerank=True, chunk=chunk)
    np.testing.assert_allclose(scores.ap, golden("reranking")["ap"], atol=1e-2)
    assert scores.map > evaluate(*sample()).map + 5


def test_it_gives_the_official_codes_distances():
    query, gallery = map(torch.from_numpy, sample()[:2])
    distances = -reranking.Reranking(query, gallery)(query[:2] @ gallery.T, 0)
    np.testing.assert_allclose(distances, golden("reranking")["distances"], atol=1e-5)


def test_a_tiny_gallery_and_many_equal_rows_are_ranked():
    assert evaluate(np.eye(2), np.eye(2) + 0.1, [0, 1], [0, 1], rerank=True).map == 100
    alike = evaluate(
        np.ones((30, 2)), np.ones((30, 2)), range(30), range(30), [0] * 30, [1] * 30, rerank=True
    )
    assert np.isfinite(alike.ap).all()


def test_the_threshold_is_the_lowest_that_lets_1_percent_of_wrong_pairs_pass():
    query, gallery, query_ids, gallery_ids, query_cameras, gallery_cameras = given = sample(200, 300)
    level, passing = threshold(*given)
    cosines, same = query @ gallery.T, query_ids[:, None] == gallery_ids
    assert (cosines[~same] >= level).mean() <= 0.01 < (cosines[~same] >= level - 1e-4).mean()
    right = cosines[same & (query_cameras[:, None] != gallery_cameras)]
    assert passing == pytest.approx(100 * (right >= level).mean())
