import re
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from unireid.data.roles import NEW_CAMERAS, OWN_CAMERAS
from unireid.metrics import METRICS
from unireid.study import Claim, Difference, NotRun, Record, paper
from unireid.study.results import Question, Results
from unireid.study.statistics import Interval, holm, paired_interval
from unireid.study.verdicts import Verdict, for_reading, judge, rows_for, scorecard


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
        paired_interval(simulated(rng, 0, seeds, seed_noise=seed_noise)).verdict() for _ in range(300)
    )
    assert 0.01 <= (verdicts["supported"] + verdicts["contradicted"]) / 300 <= 0.09


@pytest.mark.parametrize(("effect", "expected"), [(4, "supported"), (-4, "contradicted")])
@pytest.mark.slow
def test_a_known_effect_is_found(effect, expected):
    rng = np.random.default_rng(0)
    intervals = [paired_interval(simulated(rng, effect)) for _ in range(40)]
    assert {interval.verdict() for interval in intervals} == {expected}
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
    assert interval.verdict(threshold) == expected
    assert (interval.p_value(threshold) < 0.05) == (expected in ("supported", "contradicted"))


def test_holms_steps():
    p = pd.Series([0.01, 0.04, 0.03, 0.005])
    assert holm(p, 4).sort_index().tolist() == pytest.approx([0.03, 0.06, 0.06, 0.02])


def results_of(people, seen=(), **said):
    """From a table of APs by arm, seed, task, benchmark and person."""
    rows, scores = [], []
    for (arm, seed, task, benchmark), own in people.groupby(["arm", "seed", "task", "benchmark"]):
        place = {"arm": arm, "target": "", "seed": seed, "task": task, "benchmark": benchmark}
        rows.append(place | {"score": len(scores), "marks": "", "budget": "", "seen": benchmark in seen})
        scores.append(
            dict.fromkeys(METRICS, 0) | {"people": own[["person", "ap", "queries"]].to_dict("list")}
        )
    question = Question(notebook="mine", arms=dict.fromkeys(people["arm"], ""), rows=rows, **said)
    return Results(question, scores.__getitem__)


def ahead_by(effect, **claim):
    """The row for an arm that leads by so much, over the seen benchmark `a` and the unseen `b`."""
    gains = simulated(np.random.default_rng(0), 0, person_noise=1)
    gains["ap"] += effect + 3 - np.average(gains["ap"], weights=gains["queries"])
    gains = pd.concat([gains, gains.assign(benchmark="b", ap=gains["ap"] - 6)])
    results = results_of(pd.concat([gains.assign(arm="a"), gains.assign(arm="b", ap=0.0)]), seen=["a"])
    return judge(Claim(id="x", claim="x", task="i2i", better="a", worse="b", **claim), results)


@pytest.mark.parametrize(("task", "expected"), [("i2i", [9, -4]), ("both", [5.5, -1]), ("t2i", [2])])
def test_a_photo_claim_has_a_verdict_on_each_kind_of_camera_and_none_on_what_stands_aside(task, expected):
    base = simulated(np.random.default_rng(0), 0).assign(ap=0.0)
    gains = [("i2i", "home", 9), ("i2i", "away", -4), ("i2i", "target", 50), ("t2i", "target", 2)]
    ahead = pd.concat(base.assign(task=kind, benchmark=name, ap=gain) for kind, name, gain in gains)
    people = pd.concat([ahead.assign(arm="a"), ahead.assign(arm="b", ap=0.0)])
    results = results_of(people, cameras={"home": OWN_CAMERAS, "away": NEW_CAMERAS}, aside=["target"])
    card = scorecard(rows_for(Claim(id="x", claim="x", task=task, better="a", worse="b"), results))
    assert card["ours"].tolist() == pytest.approx(expected)
    said = Verdict.find(card, "x", "", "").answer("Yes.", "No.", "")
    assert re.findall("Yes|No", said) == ["Yes", "No"][: len(expected)]
    assert said.startswith("On stage 1's cameras") == (task != "t2i")


def test_both_verdicts_of_each_photo_claim_count_in_the_papers_family():
    card = scorecard([judged("4.1", 0.001, family="paper", cameras=OWN_CAMERAS)])
    assert card["holm p"].item() == pytest.approx(0.026)


def test_a_verdict_counts_the_seeds_that_its_own_arms_share():
    aps = simulated(np.random.default_rng(0), 1)
    results = results_of(pd.concat([aps.assign(arm="a"), aps.query("seed == 0").assign(arm="b", ap=0.0)]))
    assert judge(Claim(id="x", claim="x", task="i2i", better="a", worse="b"), results)["seeds"] == 1


def judged(id, p, verdict="supported", **others):
    numbers = {"ours": 2.0, "low": 0.1, "high": 3.9, "p": p, "seeds": 5}
    return {"id": id, "family": "own", "verdict": verdict, "uncorrected": verdict} | numbers | others


def test_each_family_is_corrected_apart_and_the_papers_counts_claims_to_come():
    rows = [judged("4.1", 0.03, family="paper"), judged("c", 0.04, family="controls")]
    card = scorecard([*rows, {"id": "4.2c", "family": "paper", "verdict": "not tested"}])
    assert card["verdict"].tolist() == ["inconclusive", "supported", "not tested"]
    assert card["holm p"][:2].tolist() == pytest.approx([0.03 * 17, 0.04])
    assert for_reading(card)["verdict"].iloc[0] == "inconclusive, after correction"


def test_a_users_claims_are_one_family_whatever_their_ids():
    family = Claim(id="arc", claim="", task="i2i", better="a", worse="b").family
    card = scorecard(
        [judged("arc", 0.045, family=family), judged("lora", 0.5, "inconclusive", family=family)]
    )
    assert card["verdict"].tolist() == ["inconclusive", "inconclusive"]


def test_a_claim_that_is_stated_twice_stands_once():
    rows = [judged("a", 0.02), judged("b", 0.04), judged("4.1", 0.001, family="paper")]
    reworded = judged("4.1", 0.5, family="paper", claim="Other words")
    assert scorecard([*rows, *rows, reworded]).equals(scorecard(rows))


def test_a_difference_is_rounded_once():
    card = scorecard([ahead_by(10.549)])
    said = [for_reading(card)["measured [95% interval]"].item(), str(Verdict.find(card, "x", "", ""))]
    assert card["ours"].item() == pytest.approx(10.549) and all("+10.5 " in each for each in said)


@pytest.mark.parametrize(
    ("effect", "paper", "size", "holds"),
    [(0.5, "+0.6", "small", "yes"), (4, "+29.1", "", "no"), (4, "positive", "", None)],
)
def test_size_the_papers_figure_and_domains_stand_beside_a_verdict(effect, paper, size, holds):
    row = ahead_by(effect, paper=paper)
    assert (row["size"], row.get("holds paper")) == (size, holds)
    apart = re.fullmatch(r"seen (\S+) .*; unseen (\S+) .*", row["by domain"]).groups()
    assert list(map(float, apart)) == pytest.approx([row["ours"] + 3, row["ours"] - 3], abs=0.06)


@pytest.mark.slow
def test_a_real_verdict_says_whose_stage_1_saw_the_targets_captions(open_study, real_root, real_profile):
    study = open_study(profile=real_profile, data_root=real_root)
    results = study.run({"ours": study.stage2(study.stage1()), "rde": study.stage2(frozen=False)})
    study.judge(results, Claim(id="4.1", claim="x", task="i2i", better="ours", worse="rde"))
    card = Record(study.folder).scorecard()
    assert re.fullmatch("†.*captions: ours. .*not searched for: rde.", card["note"].item())
    assert for_reading(card)["verdict"].item().endswith("†")
    assert results.table["", "", "marks"].str.startswith("†").tolist() == [True, False]
    assert card["budgets"].item() == "ours: 6 + 4 steps, 144 images; rde: 4 steps, 48 images"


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
    assert paper.difference(Claim(id="x", claim="x", task=task, better=better, worse=worse)) == expected


def test_a_verdict_agrees_with_the_score_table_and_owns_up_to_a_stand_in(shared_study, capsys):
    arms = {"a": shared_study.stage2(shared_study.stage1()), "b": shared_study.stage2(frozen=False)}
    results = shared_study.run(arms | {"c": NotRun("no data.")})
    absent = Claim(id="y", claim="x", task="both", better="c", worse="b")
    shared_study.judge(results, absent, absent.but(id="x", otherwise=Difference(better="a", worse="b")))
    row = shared_study.verdict("x").row
    averages = results.averages.mean(axis=1)
    assert row["ours"] == pytest.approx(averages["a"] - averages["b"])
    assert row["arms"] == "a - b" and "other arms" in row["note"]
    assert "is not tested here. c did not run: no data." in str(shared_study.verdict("y"))
    printed = capsys.readouterr().out
    assert "leave out training noise" in printed and "nan" not in printed


@pytest.mark.slow
def test_arms_that_are_one_model_test_no_claim(shared_study):
    arm = shared_study.stage2(shared_study.stage1())
    results = shared_study.run({"one": arm, "other": arm.but(watches=0)})
    claim = Claim(id="x", claim="x", task="t2i", better="one", worse="other")
    assert judge(claim, results)["verdict"] == "not tested"


@pytest.mark.parametrize(
    ("verdict", "words"), [("supported", "Yes."), ("contradicted", "No."), ("inconclusive", "Maybe.")]
)
def test_a_conclusion_follows_its_verdict(verdict, words):
    card = scorecard([judged("a", 0.001, verdict, claim="It wins", task="i2i", arms="mean(a, b) - c")])
    said = Verdict.find(card, "a", "", "").answer("Yes.", "No.", "Maybe.")
    assert said.startswith(f'"It wins" is {verdict}: in I2I, mean(`a`, `b`) minus `c` is +2.0 mAP')
    assert said.endswith(f"(95% interval +0.1 to +3.9). {words}")
