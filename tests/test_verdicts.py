from collections import Counter

import numpy as np
import pandas as pd
import pytest

from unireid.study import Claim, Difference, paper
from unireid.study.results import Results
from unireid.study.verdicts import Interval, caveats, judge, paired_interval, verdict


def simulated(rng, effect, seeds=3, person_noise=5.0, seed_noise=0.5, people=200):
    own, luck = rng.normal(0, person_noise, people), rng.normal(0, seed_noise, (seeds, 1))
    ap = effect + own + luck + rng.normal(0, 2, (seeds, people))
    index = pd.MultiIndex.from_product([range(seeds), range(people)], names=["seed", "person"])
    queries = np.tile(rng.integers(1, 7, people), seeds)
    return (
        pd.DataFrame({"ap": ap.ravel(), "queries": queries}, index)
        .reset_index()
        .assign(task="i2i", benchmark="a")
    )


@pytest.mark.parametrize(("seeds", "seed_noise"), [(1, 0), (3, 0.5), (5, 2)])
def test_no_effect_is_called_one_about_once_in_twenty(seeds, seed_noise):
    rng = np.random.default_rng(0)
    verdicts = Counter(
        verdict(paired_interval(simulated(rng, 0, seeds, seed_noise=seed_noise))) for _ in range(300)
    )
    assert 0.01 <= (verdicts["supported"] + verdicts["contradicted"]) / 300 <= 0.09


@pytest.mark.parametrize(("effect", "expected"), [(4, "supported"), (-4, "contradicted")])
def test_a_known_effect_is_found(effect, expected):
    rng = np.random.default_rng(0)
    intervals = [paired_interval(simulated(rng, effect)) for _ in range(40)]
    assert {verdict(interval) for interval in intervals} == {expected}
    assert np.mean([low < effect < high for _, low, high in intervals]) >= 0.85


def test_the_same_people_in_two_benchmarks_are_no_new_evidence():
    once = simulated(np.random.default_rng(0), 1)
    assert paired_interval(pd.concat([once, once.assign(benchmark="b")], ignore_index=True)) == pytest.approx(
        paired_interval(once)
    )


@pytest.mark.parametrize(
    ("low", "high", "threshold", "expected"),
    [
        (0.1, 0.5, 0, "supported"),
        (-0.5, -0.1, 0, "contradicted"),
        (-0.9, 0.9, 0, "no difference"),
        (0, 0, 0, "no difference"),
        (-0.5, 1.1, 0, "inconclusive"),
        (-1.9, -0.5, -2, "supported"),
        (-2.5, -1.5, -2, "inconclusive"),
        (-3, -2.1, -2, "contradicted"),
    ],
)
def test_the_rule(low, high, threshold, expected):
    assert verdict(Interval((low + high) / 2, low, high), threshold) == expected


@pytest.mark.parametrize(
    ("task", "better", "worse", "expected"),
    [
        ("i2i", "two_stage_large", "rde_large", "+29.1"),
        ("t2i", ["two_stage", "tal_tal"], ["iam_iam", "tal_iam"], "+0.85"),
        ("t2i", "two_stage", "retext", "+23.8"),
        ("both", "tal_tal", "dynamix", "+1.5"),
        ("t2i", "two_stage_large", "rde_large", "-1.3"),
        ("i2i", "two_stage", "rde", ""),
    ],
)
def test_the_papers_differences_come_from_its_tables(task, better, worse, expected):
    claim = Claim(id="x", claim="x", task=task, better=better, worse=worse)
    row = judge(
        claim, Results(pd.DataFrame(), pd.DataFrame(), [], {claim.worse[0]: "no data."}), paper.averages()
    )
    assert (row["paper"], row["verdict"]) == (expected, "not tested") and "no data." in row["note"]


def test_a_verdict_agrees_with_the_score_table_and_owns_up_to_a_stand_in(shared_study):
    arms = {"a": shared_study.stage2(shared_study.stage1()), "b": shared_study.stage2(frozen=False)}
    results = shared_study.run(arms)
    results.not_run["c"] = "no data."
    claim = Claim(
        id="x", claim="x", task="both", better="c", worse="b", otherwise=Difference(better="a", worse="b")
    )
    row, averages = judge(claim, results, paper.averages()), results.averages.mean(axis=1)
    assert row["ours"] == pytest.approx(averages["a"] - averages["b"], abs=0.01)
    assert row["arms"] == "a - b" and "other arms" in row["note"]
    assert "leave out training noise" in caveats(pd.DataFrame([row]))


def test_arms_that_are_one_model_test_no_claim(shared_study):
    arm = shared_study.stage2(shared_study.stage1())
    results = shared_study.run({"one": arm, "other": arm.but(watches=0)})
    claim = Claim(id="x", claim="x", task="t2i", better="one", worse="other")
    assert judge(claim, results, paper.averages())["verdict"] == "not tested"
