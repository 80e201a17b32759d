import re
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from unireid.study import Claim, Difference, paper, scorecard, tables
from unireid.study.results import Results
from unireid.study.verdicts import Interval, judge, paired_interval, verdict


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
@pytest.mark.slow
def test_no_effect_is_called_one_about_once_in_twenty(seeds, seed_noise):
    rng = np.random.default_rng(0)
    verdicts = Counter(
        verdict(paired_interval(simulated(rng, 0, seeds, seed_noise=seed_noise))) for _ in range(300)
    )
    assert 0.01 <= (verdicts["supported"] + verdicts["contradicted"]) / 300 <= 0.09


@pytest.mark.parametrize(("effect", "expected"), [(4, "supported"), (-4, "contradicted")])
@pytest.mark.slow
def test_a_known_effect_is_found(effect, expected):
    rng = np.random.default_rng(0)
    intervals = [paired_interval(simulated(rng, effect)) for _ in range(40)]
    assert {verdict(interval) for interval in intervals} == {expected}
    assert np.mean([each.low < effect < each.high for each in intervals]) >= 0.85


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
    interval = Interval((low + high) / 2, (high - low) / 2 / 1.96)
    assert verdict(interval, threshold) == expected
    assert (interval.p_value(threshold) < 0.05) == (expected in ("supported", "contradicted"))


def test_holms_steps():
    p = pd.Series([0.01, 0.04, 0.03, 0.005])
    assert scorecard.holm(p, 4).sort_index().tolist() == pytest.approx([0.03, 0.06, 0.06, 0.02])


def judged(claim_id, p, notebook, verdict="supported"):
    numbers = {"ours": 2.0, "low": 0.1, "high": 3.9, "p": p, "seeds": "5", "source": "demo, simulated data"}
    return {"id": claim_id, "notebook": notebook, "verdict": verdict, "uncorrected": verdict} | numbers


def test_each_family_is_corrected_apart_and_anew_with_each_notebook(tmp_path, monkeypatch):
    assert (
        scorecard.update(tmp_path, [judged("4.1", 0.03, "01")])["holm p"].item() == "0.54"
    )  # 17 are to come.
    monkeypatch.setattr(scorecard, "CLAIMS", 0)
    rows = [judged("4.2a", 0.04, "02", "contradicted"), judged("4.2 control", 0.04, "02")]
    rows += [judged("lab a", 0.04, "02"), {"id": "4.2c", "notebook": "02", "verdict": "not tested"}]
    card = scorecard.update(tmp_path, rows)
    assert card["verdict"].tolist() == [
        "inconclusive",
        "inconclusive",
        "supported",
        "supported",
        "not tested",
    ]
    assert scorecard.for_reading(card)["verdict"].iloc[0] == "inconclusive, after correction"
    card = scorecard.update(tmp_path, [judged("4.2a", 0.001, "02", "contradicted")])
    assert card["verdict"].tolist() == ["supported", "contradicted"]


def test_a_released_scorecard_keeps_its_rows(tmp_path):
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/scorecard.csv").write_text(
        "id,claim,task,paper,ours,low,high,verdict,arms,by benchmark,seeds,note,notebook,source\n"
        "4.1,Poor,i2i,+29.1,22.45,21.15,23.75,supported,a - b,x +22.4,3,,01,real data\n"
    )
    before = scorecard.read(tmp_path)
    card = scorecard.update(tmp_path, [judged("4.2a", 0.03, "02")])
    assert card.iloc[0].tolist() == before.iloc[0].tolist() and card["holm p"][1] == "0.54"
    assert scorecard.NOT_CORRECTED in (text := scorecard.as_text(tmp_path)) and "+22.4 [+21.1, +23.8]" in text


@pytest.mark.parametrize(
    ("effect", "paper", "size", "holds"),
    [(0.5, "+0.6", "small", "yes"), (4, "+29.1", "", "no"), (4, "positive", "", "")],
)
def test_size_the_papers_figure_and_domains_stand_beside_a_verdict(effect, paper, size, holds):
    seen = simulated(np.random.default_rng(0), effect + 3, person_noise=1)
    seen["ap"] += effect + 3 - np.average(seen["ap"], weights=seen["queries"])
    unseen = seen.assign(benchmark="b", ap=seen["ap"] - 6)
    gains = pd.concat([seen, unseen])
    people = pd.concat([gains.assign(arm="a"), gains.assign(arm="b", ap=0.0)])
    results = Results(
        people.assign(metric="map", marks=""), people, ["a", "b"], {}, seen={"a": {("i2i", "a")}}
    )
    claim = Claim(id="x", claim="x", task="i2i", better="a", worse="b", paper=paper)
    row = judge(claim, results, pd.DataFrame())
    assert (row["size"], row["holds paper"]) == (size, holds)
    apart = re.fullmatch(r"seen (\S+) .*; unseen (\S+) .*", row["by domain"]).groups()
    assert list(map(float, apart)) == pytest.approx([row["ours"] + 3, row["ours"] - 3], abs=0.06)


@pytest.mark.slow
def test_a_real_verdict_says_whose_stage_1_saw_the_targets_captions(open_study, real_root, real_profile):
    study = open_study(profile=real_profile, data_root=real_root)
    results = study.run({"ours": study.stage2(study.stage1()), "rde": study.stage2(frozen=False)})
    study.judge(results, Claim(id="4.1", claim="x", task="i2i", better="ours", worse="rde"))
    card = scorecard.read(study.folder)
    assert re.fullmatch("†.*captions: ours. .*not searched for: rde.", card["note"].item())
    assert scorecard.for_reading(card)["verdict"].item().endswith("†")
    assert tables.scores(results)["", "", "marks"].str.startswith("†").tolist() == [True, False]
    assert card["budgets"].item() == "ours: 6 + 4 steps, 144 pictures; rde: 4 steps, 48 pictures"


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
    shared_study.judge(results, claim)
    text = scorecard.as_text(shared_study.folder)
    assert "leave out training noise" in text and "nan" not in text


@pytest.mark.slow
def test_arms_that_are_one_model_test_no_claim(shared_study):
    arm = shared_study.stage2(shared_study.stage1())
    results = shared_study.run({"one": arm, "other": arm.but(watches=0)})
    claim = Claim(id="x", claim="x", task="t2i", better="one", worse="other")
    assert judge(claim, results, paper.averages())["verdict"] == "not tested"
