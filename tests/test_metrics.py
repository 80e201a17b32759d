import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import golden
from unireid import UserError, metrics
from unireid.data.benchmarks import benchmark_of
from unireid.metrics import METRICS, evaluate
from unireid.speed import generated


def figures(scores):
    return [getattr(scores, name) for name in METRICS]


def by_sorting(query, gallery, query_ids, gallery_ids, query_cameras, gallery_cameras):
    rows = []
    for vector, person, camera in zip(query, query_ids, query_cameras, strict=True):
        order = np.argsort(-(gallery @ vector) / np.linalg.norm(gallery, axis=1))
        order = order[(gallery_ids[order] != person) | (gallery_cameras[order] != camera)]
        if len(ranks := np.flatnonzero(gallery_ids[order] == person) + 1):
            precision = np.arange(1, len(ranks) + 1) / ranks
            rows.append([*(ranks[0] <= k for k in (1, 5, 10)), precision.mean(), precision[-1]])
    return 100 * np.mean(rows, axis=0), len(query) - len(rows)


def test_text_protocol_matches_the_official_code():
    case = golden("rde_misc")["t2i_metrics"]
    similarity = np.array(case["similarity"])
    scores = evaluate(
        similarity, np.eye(similarity.shape[1]), case["query_identity"], case["gallery_identity"]
    )
    assert figures(scores) == pytest.approx(
        [case[name] for name in ("R1", "R5", "R10", "mAP", "mINP")], abs=1e-4
    )


@given(st.integers(0, 999), st.integers(1, 20))
def test_counting_equals_sorting_at_any_chunk_size(seed, chunk):
    rng = np.random.default_rng(seed)
    data = [rng.normal(size=(rows, 5)) for rows in (15, 40)] + [
        rng.integers(high, size=rows) for high in (12, 2) for rows in (15, 40)
    ]
    scores, (expected, skipped) = evaluate(*data, chunk=chunk), by_sorting(*data)
    assert figures(scores) == pytest.approx(expected)
    assert scores.skipped == skipped


def test_a_collapsed_model_scores_as_badly_as_can_be():
    scores = evaluate(np.ones((1, 3)), np.ones((20, 3)), [0], range(20), [0], [1] * 20)
    assert figures(scores) == pytest.approx([0, 0, 0, 5, 5])


def test_rank_10_of_six_pictures():
    gallery = np.array([[1, number] for number in range(6)], dtype=float)
    assert figures(evaluate([[1.0, 0.0]], gallery, ["f"], list("abcdef"))) == pytest.approx(
        [0, 0, 100, 100 / 6, 100 / 6]
    )


def test_a_nan_embedding_is_refused():
    with pytest.raises(UserError, match="1 of the gallery embeddings are not finite"):
        evaluate(np.eye(2), [[1, 0], [np.nan, 1]], [0, 1], [0, 1])


def test_one_camera_is_explained_and_an_absent_person_is_counted():
    with pytest.raises(UserError, match="another camera"):
        evaluate(np.eye(2), np.eye(2), [0, 1], [0, 1], [0, 0], [0, 0])
    scores = evaluate(np.eye(2), np.eye(2) + 0.1, [0, 5], [0, 1])
    assert (scores.skipped, scores.map) == (1, 100)


@given(st.integers(0, 999))
def test_the_device_counts_ranks_as_the_host_does_ties_included(seed):
    rng = np.random.default_rng(seed)
    block = torch.tensor(rng.integers(-3, 4, size=(6, 20))).float()
    own = [rng.permutation(20)[: rng.integers(6)] for _ in block]
    matches = [rows[rng.random(len(rows)) < 0.7] for rows in own]
    host, device = (
        [ranks.tolist() for ranks in count(block.clone(), matches, own)]
        for count in (metrics._ranks_on_host, metrics._ranks_on_device)
    )
    assert host == device


def test_scoring_never_holds_the_whole_matrix():
    given = generated(0.3, shrink=20)
    with torch.profiler.profile(profile_memory=True) as profile:
        metrics.evaluate(given[0][:, :8], given[1][:, :8], *given[2:], chunk=16)
    assert max(event.cpu_memory_usage for event in profile.events()) == 16 * len(given[1]) * 4


@pytest.mark.parametrize("cameras", [None, [None] * 40, [np.nan] * 40, ["door", None] * 20, [1, pd.NA] * 20])
@pytest.mark.parametrize("queries", [40, 10])
def test_no_image_matches_itself_whatever_is_known_of_the_cameras(cameras, queries):
    rows, people = np.random.default_rng(0).normal(size=(40, 8)).astype(np.float32), np.arange(40) // 2
    given = [] if cameras is None else [pd.Series(cameras)[:queries], pd.Series(cameras)]
    scores = evaluate(rows[:queries], rows, people[:queries], people, *given)
    expected, _ = by_sorting(rows[:queries], rows, people[:queries], people, range(queries), np.arange(40))
    assert figures(scores) == pytest.approx(expected) and scores.rank1 < 50


@pytest.mark.parametrize("nobody", [None, -1, "-1"])
def test_a_query_without_an_id_is_refused(nobody):
    with pytest.raises(UserError, match="no id"):
        evaluate(np.eye(2), np.eye(2) + 1, ["a", nobody], ["a", nobody])


def test_a_caption_is_never_taken_for_its_image():
    table = pd.DataFrame({"identity": ["a", "b"], "captions": [["A hat."], ["A coat."]]})
    assert benchmark_of(table, "two", "t2i").evaluate(np.eye(2), np.eye(2)).map == 100


def test_memory_grows_with_the_images_and_not_with_their_square():
    def peak(count):
        rng = np.random.default_rng(0)
        rows, people, cameras = rng.normal(size=(count, 4)), np.arange(count) % 2, rng.integers(6, size=count)
        tracemalloc.start()
        evaluate(rows, rows, people, people, cameras, cameras, chunk=32)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(1200) < 4 * peak(400)


def biased_by_camera(people=40):
    rng = np.random.default_rng(0)
    ids, cameras = np.tile(np.arange(people), 3), np.repeat(["door", "hall", "yard"], people)
    rows = rng.normal(size=(people, 32))[ids] + np.repeat(3 * rng.normal(size=(3, 32)), people, axis=0)
    return rows, ids, cameras


def test_standardising_per_camera_removes_a_cameras_bias():
    rows, ids, cameras = biased_by_camera()
    given = rows[:40], rows[40:], ids[:40], ids[40:], cameras[:40], cameras[40:]
    by_hand = pd.DataFrame(rows / np.linalg.norm(rows, axis=1, keepdims=True)).groupby(cameras)
    by_hand = by_hand.transform(lambda column: (column - column.mean()) / column.std()).to_numpy()
    assert np.vstack(metrics.standardised(*given[:2], *given[4:])) == pytest.approx(by_hand, abs=1e-3)
    assert evaluate(*given).map < 70 and evaluate(*given, per_camera=True).map > 99


def test_standardising_needs_enough_images_in_every_camera():
    rows, ids, cameras = biased_by_camera(people=19)
    for known, message in (cameras, "Camera door has 19 images"), (None, "camera of every image"):
        with pytest.raises(UserError, match=message):
            evaluate(rows, rows, ids, ids, known, known, per_camera=True)
