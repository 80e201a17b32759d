"""Each claim's verdict, and the scorecard: all of them in one table, corrected for their number."""

import re
from collections.abc import Iterable
from typing import Any

import pandas as pd

from unireid.data.market_attributes import TEMPLATED
from unireid.data.roles import NEW_CAMERAS, OWN_CAMERAS
from unireid.study import paper
from unireid.study.results import SAW_TARGET, Results
from unireid.study.statistics import NEGLIGIBLE, Claim, Difference, holm, paired_interval
from unireid.utils.errors import UserError

NUMBERS = ["ours", "low", "high", "p", "holm p", "seeds"]
COLUMNS = [
    "id", "claim", "task", "paper", "ours", "low", "high", "verdict", "arms", "by benchmark", "seeds", "note",
    "notebook", "source", "size", "holds paper", "uncorrected", "p", "holm p", "by domain", "budgets",
    "family", "cameras",
]  # fmt: skip
MEASURED = "measured [95% interval]"
WARNINGS = {
    "overlap": "Trained on some of the test people",
    SAW_TARGET: "† Stage 1 saw the target's captions",
    TEMPLATED: "† Trained on captions that were made from attributes",
}
RULE = (
    "I2I is photo queries, and T2I text queries. "
    "Each row is a difference in mAP, averaged over the benchmarks of its task, with a paired 95% interval "
    "over test people and seeds. A claim is supported if the interval lies above 0 and contradicted if it "
    "lies below, provided that this survives Holm's correction within its family of claims. An interval that "
    "holds 0 means no difference if it lies within 1 mAP of 0. All else is inconclusive. A difference under "
    "1 mAP is called small."
)


def rows_for(claim: Claim, results: Results) -> list[dict[str, Any]]:
    """An effect on photo queries can have one sign on stage 1's cameras, and another on new ones."""
    is_split = results.question.cameras and "i2i" in claim.tasks
    return [judge(claim, results, cameras) for cameras in ([OWN_CAMERAS, NEW_CAMERAS] if is_split else [""])]


def judge(claim: Claim, results: Results, cameras: str = "") -> dict[str, Any]:
    """A row of the scorecard, before correction."""
    question = results.question
    row = claim.model_dump(include={"id", "claim", "task", "family"}) | {"cameras": cameras}
    row |= {"notebook": question.notebook, "source": question.source, "verdict": "not tested"}
    row["paper"] = paper.difference(claim) if claim.paper is None else claim.paper
    tested = claim.testable(results.not_run)
    row["arms"] = str(tested or claim)
    if not tested:
        return row | {"note": _absence(claim, results)}
    differences = results.differences(tested)
    if differences["task"].nunique() > 1 and not differences["ap"].any():
        note = "The arms score exactly alike on everyone in both tasks, so they are one model."
        return row | {"note": note}
    differences = differences[differences["task"].isin(claim.tasks)]
    if differences.empty:
        raise UserError(f"The arms {tested} have no {claim.task} scores in common to compare.")
    rows = results.rows[results.rows["arm"].isin(tested.weights) & results.rows["task"].isin(claim.tasks)]
    by_benchmark = differences.groupby("benchmark")
    differences = results.counted(differences, cameras)
    interval = paired_interval(differences)
    is_seen = rows.groupby(["task", "benchmark"])["seen"].any()
    domains = is_seen.map({True: "seen", False: "unseen"})
    by_domain = differences.join(domains, on=["task", "benchmark"]).groupby("seen")
    row |= {
        "ours": interval.estimate,
        "low": interval.low,
        "high": interval.high,
        "p": interval.p_value(claim.threshold),
        "size": "small" if abs(interval.estimate) < NEGLIGIBLE else "",
        "budgets": "; ".join(f"{arm}: {results.budgets[arm]}" for arm in tested.weights),
        "by benchmark": ", ".join(
            f"{name} {paired_interval(own).estimate:+.1f}" for name, own in by_benchmark
        ),
        "by domain": "; ".join(f"{name} {paired_interval(own)}" for name, own in by_domain),
        "seeds": differences["seed"].nunique(),
        "note": _note(claim, tested, results, results.counted(rows, cameras)),
    }
    row["verdict"] = row["uncorrected"] = interval.verdict(claim.threshold)
    size = pd.to_numeric(row["paper"], errors="coerce")  # Some of the paper's claims have only a direction.
    if pd.notna(size):
        row["holds paper"] = "yes" if interval.low <= size <= interval.high else "no"
    return row


def _absence(claim: Claim, results: Results) -> str:
    absent = [arm for arm in claim.weights if arm in results.not_run]
    return f"{', '.join(absent)} did not run: {results.not_run[absent[0]].splitlines()[0]}"


def _note(claim: Claim, tested: Difference, results: Results, rows: pd.DataFrame) -> str:
    notes = []
    if claim.threshold:
        notes.append(f"Judged against {claim.threshold:g} in place of 0.")
    if tested is not claim:
        notes.append(f"† Tested on other arms than the paper's, because {_absence(claim, results)}")
    for mark, warning in WARNINGS.items():
        marked = rows.loc[rows["marks"].str.contains(mark), "arm"].unique()
        if len(marked):
            notes.append(f"{warning}: {', '.join(marked)}.")
    rivals = [arm for arm in tested.weights if arm in results.question.unsearched]
    if rivals:
        notes.append(f"This profile's settings were not searched for: {', '.join(rivals)}.")
    return " ".join([*notes, claim.note]).strip()


def scorecard(rows: Iterable[dict[str, Any]]) -> pd.DataFrame:
    """A claim that is stated twice stands once, as it first came. The paper's are known by id and task."""
    blank = {name: None if name in NUMBERS else "" for name in COLUMNS}
    card = pd.DataFrame([blank | row for row in rows], columns=COLUMNS).astype(dict.fromkeys(NUMBERS, float))
    words = card["claim"].mask(card["family"] == "paper", "")
    card = card[~card.assign(claim=words).duplicated(["id", "claim", "task", "cameras"])]
    card = card.reset_index(drop=True)
    planned = paper.CLAIMS + (paper.PHOTO_CLAIMS if card["cameras"].any() else 0)
    for family, own in card.groupby("family"):
        size = max(len(own), planned) if family == "paper" else len(own)  # Those to come count too.
        card.update(holm(own["p"].dropna(), size - own["p"].isna().sum()).rename("holm p"))
    falls = card["verdict"].isin(["supported", "contradicted"]) & (card["holm p"] >= 0.05)
    card.loc[falls, "verdict"] = "inconclusive"
    return card.astype({"seeds": "Int64"})


class Verdict:
    """A row of the scorecard. As text, it is a few sentences."""

    def __init__(self, row: dict[str, Any], on_own_cameras: "Verdict | None" = None) -> None:
        """Where a claim has two verdicts, `row` is that on new cameras, which is what the paper tests."""
        self.row = row
        self.on_own_cameras = on_own_cameras
        self.word = row["verdict"]
        self.difference = row["ours"]
        self.is_tested = self.word != "not tested"
        self.dagger = " †" if "†" in row["note"] else ""
        self.has_fallen = self.is_tested and row["uncorrected"] != self.word

    @classmethod
    def find(cls, card: pd.DataFrame, id: str, task: str, about: str) -> "Verdict":
        rows = card[card["id"] == id].to_dict("records")
        rows = [row for row in rows if task in ("", row["task"]) and about in row["claim"]]
        if [row["cameras"] for row in rows] == [OWN_CAMERAS, NEW_CAMERAS]:
            return cls(rows[1], cls(rows[0]))
        if len(rows) != 1:
            raise UserError(f"This notebook has judged {len(rows)} claims that fit {id} {task} {about}.")
        return cls(rows[0])

    @property
    def interval(self) -> str:
        return "{ours:+.1f} [{low:+.1f}, {high:+.1f}]".format(**self.row) if self.is_tested else ""

    @property
    def in_brief(self) -> str:
        words = [self.word, self.row["size"], "after correction" if self.has_fallen else ""]
        return ", ".join(filter(None, words)) + self.dagger

    @property
    def size(self) -> str:
        """The difference, on each kind of camera, for a sentence of one's own."""
        if not self.is_tested:
            return "no amount that could be measured"
        parts = []
        for each in self._each:
            place = f" on {each.row['cameras']}" if each.row["cameras"] else ""
            parts.append(f"{each.difference:+.1f} mAP{place} ({each.word})")
        return " and ".join(parts)

    def answer(self, supported: str, contradicted: str, undecided: str) -> str:
        """The verdict, followed by the one of these that fits it."""
        answers = {"supported": supported, "contradicted": contradicted, "not tested": ""}
        said = [f"{each._sentence} {answers.get(each.word, undecided)}".strip() for each in self._each]
        return " ".join(said)

    def __str__(self) -> str:
        return " ".join(each._sentence for each in self._each)

    @property
    def _each(self) -> list["Verdict"]:
        return [self.on_own_cameras, self] if self.on_own_cameras and self.is_tested else [self]

    @property
    def _sentence(self) -> str:
        row = self.row
        task = "the mean of both tasks" if row["task"] == "both" else row["task"].upper()
        if not self.is_tested:
            return f'"{row["claim"]}" ({task}) is not tested here. {row["note"]}'
        outcome = "shows no difference" if self.word == "no difference" else f"is {self.word}"
        if self.has_fallen:
            outcome += " after the correction for many claims"
        arms = re.sub(r"\b(?!mean\()[^\W\d][\w.+]*", r"`\g<0>`", row["arms"]).replace(" - ", " minus ")
        size = "{ours:+.1f} mAP (95% interval {low:+.1f} to {high:+.1f})".format(**row)
        if row["paper"]:
            size += f", where the paper's figure is {row['paper']}"
        place = f"On {row['cameras']}, " if row["cameras"] else ""
        return f'{place}"{row["claim"]}" {outcome}: in {task}, {arms} is {size}.{self.dagger}'


def tasks_in_words(card: pd.DataFrame) -> pd.Series:
    tasks = card["task"].replace({"i2i": "I2I", "t2i": "T2I"})
    return (tasks + ", " + card["cameras"]).str.removesuffix(", ")


def for_reading(card: pd.DataFrame) -> pd.DataFrame:
    """What fits a screen. `notes` has the rest."""
    verdicts = [Verdict(row) for row in card.to_dict("records")]
    card = card.assign(
        task=tasks_in_words(card),
        ours=[each.interval for each in verdicts],
        verdict=[each.in_brief for each in verdicts],
    )
    table = card.set_index("id")[["claim", "task", "arms", "paper", "ours", "verdict"]]
    return table.rename(columns={"ours": MEASURED})


def for_a_paper(card: pd.DataFrame) -> pd.DataFrame:
    table = for_reading(card).set_index("claim")[["task", MEASURED, "verdict"]]
    return table.set_axis(["Task", "Difference in mAP [95% interval]", "Verdict"], axis=1)


def notes(card: pd.DataFrame) -> str:
    """Each remark once, after the claims that it is about, and then what each arm was trained for."""
    remarks = card[card["note"] != ""].groupby("note", sort=False)["id"].unique()
    said = [f"{', '.join(ids)}: {note}" for note, ids in remarks.items()]
    budgets = dict.fromkeys(budget for row in card["budgets"] if row for budget in row.split("; "))
    if budgets:
        said.append(f"Training: {'; '.join(budgets)}.")
    return " ".join(said)


def limits(card: pd.DataFrame) -> str:
    """What a reader of these rows must know."""
    seeds = set(card["seeds"].dropna())
    said = []
    if any("†" in note for note in card["note"]):
        said.append(
            "† marks other arms than the paper's, or captions that are made up or the target's in stage 1."
        )
    if 1 in seeds:
        said.append("With one seed, the intervals leave out training noise, so they are too narrow.")
    if len(seeds) > 1:
        said.append("The rows pool different numbers of seeds. Run every notebook with the same ones.")
    return " ".join(said)
