"""All of a study's verdicts in one table, corrected for their number."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unireid.study.paper import CLAIMS
from unireid.study.workspace import StudyFolder
from unireid.utils.errors import UserError
from unireid.utils.files import read_csv
from unireid.views.display import as_latex

FIRST = ["id", "claim", "task", "paper", "ours", "low", "high", "verdict", "arms", "by benchmark", "seeds"]
FIRST += ["note", "notebook", "source"]
COLUMNS = [*FIRST, "size", "holds paper", "uncorrected", "p", "holm p", "by domain", "budgets"]
RULE = (
    "Each row is a difference in mAP, averaged over the benchmarks of its task, with a paired 95% interval "
    "over test people and seeds. A claim is supported if the interval lies above 0 and contradicted if it "
    "lies below, provided that this survives Holm's correction within its family: the paper's claims, the "
    "controls, the ablation or the lab. An interval that holds 0 means no difference if it lies within 1 mAP "
    "of 0. All else is inconclusive. A difference under 1 mAP is called small."
)
PROVISIONAL = "The correction can change as other notebooks finish. The report has the final verdicts."
ONE_SEED = "With one seed, the intervals leave out training noise, so they are too narrow."
UNEQUAL_SEEDS = "The rows pool different numbers of seeds. Run every notebook with the same ones."
DAGGER = "† marks other arms than the paper's, or other captions: the target's in stage 1, or made-up ones."
NOT_CORRECTED = "Rows with no p-value are not corrected. Run their notebooks again."
BUILT_TO_FIT = (
    "The simulated world was built to meet the paper's premises. It shows what follows from them, and is no "
    "evidence that real people meet them."
)


def read(folder: Path) -> pd.DataFrame:
    """A study's scorecard, as text. Columns that an earlier release did not write are empty."""
    file = folder / "tables" / "scorecard.csv"
    rows = read_csv(file, FIRST) if file.exists() else pd.DataFrame()
    return rows.reindex(columns=COLUMNS).astype("str").fillna("")


def update(folder: StudyFolder, notebook: str, rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Replaces one notebook's rows, corrects all anew, and returns that notebook's."""
    blank = dict.fromkeys(COLUMNS, "") | {"notebook": notebook}
    new = pd.DataFrame([blank | row for row in rows], columns=COLUMNS).astype(str)
    with folder.lock:
        earlier = read(folder.path).query("notebook != @notebook")
        card = corrected(pd.concat([earlier, new]).sort_values("notebook", kind="stable"))
        folder.write_csv("tables/scorecard.csv", card)
        latex = as_latex(for_reading(card), "Scorecard.", ", ".join(card["source"].unique()))
        folder.write_text("tables/scorecard.tex", latex)
    return card[card["notebook"] == notebook]


def withdraw(folder: StudyFolder, notebook: str) -> None:
    """Its claims stay listed, without figures or verdicts."""
    claims = read(folder.path).query("notebook == @notebook")[
        ["id", "claim", "task", "paper", "arms", "source"]
    ]
    if len(claims):
        note = f"Its data, code or settings have changed. Run notebook {notebook} again."
        update(folder, notebook, claims.assign(verdict="stale", note=note).to_dict("records"))


class Verdict:
    """A row of the scorecard. As text, it is a few sentences."""

    def __init__(self, row: dict[str, str]) -> None:
        self.row, self.word = row, row["verdict"]
        self.difference = float(row["ours"] or "nan")

    def answer(self, supported: str, contradicted: str, undecided: str) -> str:
        """The verdict, followed by the one of these that fits it."""
        chosen = {"supported": supported, "contradicted": contradicted}.get(self.word, undecided)
        return f"{self} {chosen if self.row['ours'] else ''}".strip()

    def __str__(self) -> str:
        row = self.row
        task = {"both": "the mean of both tasks"}.get(row["task"], row["task"].upper())
        if not row["ours"]:
            return f'"{row["claim"]}" ({task}) is {self.word} here. {row["note"]}'
        arms = re.sub(r"\b(?!mean\()[^\W\d][\w.+]*", r"`\g<0>`", row["arms"]).replace(" - ", " minus ")
        ours, low, high = (f"{float(row[name]):+.1f}" for name in ("ours", "low", "high"))
        paper = f", where the paper's figure is {row['paper']}" * bool(row["paper"])
        outcome = "shows no difference" if self.word == "no difference" else f"is {self.word}"
        fell = " after the correction for many claims" * (row["uncorrected"] != self.word)
        dagger = " †" * ("†" in row["note"])
        return (
            f'"{row["claim"]}" {outcome}{fell}: in {task}, {arms} is {ours} mAP '
            f"(95% interval {low} to {high}){paper}.{dagger}"
        )


def verdict(folder: Path, notebook: str, id: str, task: str, about: str) -> Verdict:
    rows = read(folder).query("notebook == @notebook and id == @id").to_dict("records")
    if len(rows := [row for row in rows if task in ("", row["task"]) and about in row["claim"]]) != 1:
        raise UserError(f"Notebook {notebook} has judged {len(rows)} claims that fit {id} {task} {about}.")
    return Verdict(rows[0])


def scope(is_trial: bool, source: str) -> str:
    """What a profile can and cannot show."""
    if is_trial:
        return "This profile only tries the code, with a few steps. Its numbers mean nothing."
    if "real" not in source.partition(";")[0].rpartition(", ")[2]:
        return BUILT_TO_FIT
    return (
        "These are real people, so a verdict is evidence for these data sets and this model. It checks the "
        "paper's own figures only as far as both are the paper's."
    )


def seeds_note(card: pd.DataFrame) -> str:
    counts = set(card["seeds"]) - {""}
    return " ".join([ONE_SEED] * ("1" in counts) + [UNEQUAL_SEEDS] * (len(counts) > 1))


def dagger_note(card: pd.DataFrame) -> str:
    return DAGGER * bool(card["note"].str.contains("†").any())


def family_of(claim_id: str) -> str:
    if claim_id.endswith("control"):
        return "controls"
    return "paper" if re.fullmatch(r"\d+\.\d+[a-z]?", claim_id) else claim_id.partition(" ")[0]


def holm(p: pd.Series, family: int) -> pd.Series:
    """Adjusted p-values: the smallest counts once for each claim of the family, the next once less, ..."""
    rising = p.sort_values()
    return (rising * (family - np.arange(len(p)))).cummax().clip(upper=1)


def corrected(card: pd.DataFrame) -> pd.DataFrame:
    """A claim that has no p-value, or is still to be judged, counts in its family all the same."""
    card = card.reset_index(drop=True)
    for family, rows in card.groupby(card["id"].map(family_of)):
        size = max(len(rows), CLAIMS * (family == "paper")) - (rows["verdict"] == "not tested").sum()
        for row, adjusted in holm(rows.loc[rows["p"] != "", "p"].astype(float), size).items():
            verdict = card.loc[row, "uncorrected"]
            falls = verdict in ("supported", "contradicted") and adjusted >= 0.05
            card.loc[row, ["holm p", "verdict"]] = f"{adjusted:.4g}", "inconclusive" if falls else verdict
    return card


def in_words(row: Any) -> str:
    """A row's verdict, with what stands beside it."""
    notes = [row["size"], "after correction" * (row["uncorrected"] not in ("", row["verdict"]))]
    return ", ".join(filter(None, [row["verdict"], *notes])) + " †" * ("†" in row["note"])


def for_reading(card: pd.DataFrame) -> pd.DataFrame:
    def interval(row: Any) -> str:
        if not row["ours"]:
            return ""
        return "{:+.1f} [{:+.1f}, {:+.1f}]".format(*(float(row[name]) for name in ("ours", "low", "high")))

    rows = card.to_dict("records")
    card = card.assign(ours=list(map(interval, rows)), verdict=list(map(in_words, rows)))
    columns = ["claim", "task", "paper", "ours", "holds paper", "verdict", "arms", "budgets", "by benchmark"]
    return (
        card.replace({"task": {"i2i": "I2I", "t2i": "T2I"}})
        .set_index("id")[[*columns, "by domain", "note"]]
        .rename(columns={"ours": "ours [95% interval]", "holds paper": "holds the paper's"})
    )


def as_text(folder: Path) -> str:
    """For a terminal. The report has each row's arms, budgets and notes too."""
    if (card := read(folder)).empty:
        return ""
    table = for_reading(card)
    is_real = not card["source"].str.contains("simulated data").all()
    columns = [*table.columns[: table.columns.get_loc("arms")], *["by domain"] * is_real]
    shown = table[columns].reset_index().to_string(index=False)
    return "\n".join(filter(None, ["Scorecard", shown, dagger_note(card), caveats(card, folder)]))


def caveats(card: pd.DataFrame, folder: Path) -> str:
    tested = card[card["ours"] != ""]
    said = [RULE, seeds_note(tested)]
    said += [NOT_CORRECTED] * bool((tested["p"] == "").any())
    if card["source"].str.contains("simulated data").any():
        said += [BUILT_TO_FIT, _premises(folder / "tables" / "00_premises.csv", set(card["source"]))]
    return " ".join(filter(None, said))


def _premises(file: Path, sources: set[str]) -> str:
    rows = read_csv(file, ["premise", "holds", "source"]) if file.exists() else None
    if rows is None or not sources.issuperset(rows["source"]):
        return "The premises have not been measured with these settings: notebook 00 does that."
    failed = rows.loc[rows["holds"] != "True", "premise"]
    return f"These premises FAIL here: {'; '.join(failed)}." if len(failed) else "All of them hold here."
