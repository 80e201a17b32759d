"""A study's folder, read as a whole: its questions, the scores that they name, and the views of those."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import pandas as pd

from unireid.study import verdicts
from unireid.study.planning import Plan
from unireid.study.results import KEY, Question, Results
from unireid.study.scores import Score, read_score
from unireid.study.workspace import Workspace
from unireid.utils.errors import UserError
from unireid.utils.files import read_csv, read_json
from unireid.views.display import as_latex

_JUDGED: dict[tuple, list] = {}  # A question names its scores, which never change, so its rows do not either.


class Record:
    """`Record("outputs/published/demo")`: what was found then, whatever the code and the data are now."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        self.results: dict[str, Results] = {}  # by notebook
        if "files" in read_json(self.folder / "results.json", "results"):
            self.results = _of_format_2(self.folder)
        for file in sorted(self.folder.glob("questions/*.json")):
            with suppress(UserError):  # Its notebook mends what is damaged, the next time that it runs.
                question = Question.read(file)
                self.results[question.notebook] = Results(question, self.score)

    def score(self, name: str) -> Score:
        if name in self._packed:
            return json.loads(self._packed[name])
        return read_score(self.folder / f"scores/{name}.json")

    @property
    def sources(self) -> str:
        """The kinds of data behind its results."""
        return " and the ".join(dict.fromkeys(each.question.source for each in self.results.values()))

    def scorecard(self) -> pd.DataFrame:
        return verdicts.scorecard(self._judged)

    def verdicts_of(self, notebook: str) -> pd.DataFrame:
        """Its rows of the scorecard, with its own verdict where an earlier notebook has the same claim."""
        rows = sorted(self._judged, key=lambda row: row["notebook"] != notebook)
        return verdicts.scorecard(rows).query("notebook == @notebook")

    def verdict(self, notebook: str, id: str, task: str = "", about: str = "") -> verdicts.Verdict:
        return verdicts.Verdict.find(self.verdicts_of(notebook), id, task, about)

    def caveats(self, card: pd.DataFrame) -> str:
        cautions = dict.fromkeys(results.question.caution for results in self.results.values())
        return " ".join(filter(None, [verdicts.RULE, verdicts.limits(card), *cautions]))

    def views(self) -> dict[str, pd.DataFrame]:
        """By file name, the tables that span all notebooks."""
        every = self.results.values()
        provenance = [
            {"notebook": name} | row
            for name, each in self.results.items()
            for row in each.question.provenance
        ]
        return {
            "results.csv": pd.concat(each.scores for each in every),
            "runs.csv": pd.concat(each.rows for each in every)[[*KEY, "run", "score"]],
            "provenance.csv": pd.DataFrame(provenance),
            "tables/scorecard.csv": self.scorecard(),
        }

    @cached_property
    def _judged(self) -> list[dict[str, object]]:
        rows = []
        for results in self.results.values():
            key = self.folder, results.question.model_dump_json()
            if key not in _JUDGED:
                _JUDGED[key] = list(_verdict_rows(results))
            rows += _JUDGED[key]
        return rows

    @cached_property
    def _packed(self) -> dict[str, str]:
        """A published study has one file for all the scores of a seed."""
        tables = map(pd.read_parquet, self.folder.glob("scores/*.parquet"))
        return {name: content for table in tables for name, content in table.to_numpy()}


def _verdict_rows(results: Results) -> Iterator[dict]:
    for claim in results.question.claims:
        with suppress(UserError):  # Its arms have changed since, and can no longer be compared.
            yield from verdicts.rows_for(claim, results)


def _of_format_2(folder: Path) -> dict[str, Results]:
    """Formats 1 and 2 kept scores in tables. Their verdicts are in their `tables/scorecard.csv`."""
    found = {}
    every = read_csv(folder / "results.csv", KEY, {"seed": int, "value": float})
    for notebook, table in every.groupby("notebook"):
        people = read_csv(folder / f"person_ap/{notebook}.csv", KEY, {"seed": int}).groupby(KEY)
        rows = table.drop_duplicates(KEY).assign(score=lambda rows: range(len(rows)), budget="", run="")
        scores = [
            dict(own[["metric", "value"]].to_numpy())
            | {"people": people.get_group(key)[["person", "ap", "queries"]].to_dict("list")}
            for key, own in table.groupby(KEY, sort=False)
        ]
        arms = dict.fromkeys(table["arm"], "")
        question = Question(
            notebook=notebook, arms=arms, rows=rows.drop(columns=["metric", "value"]).to_dict("records")
        )
        found[notebook] = Results(question, scores.__getitem__)
    return found


def current_record(workspace: Workspace) -> Record:
    """Only what today's code, profile and data would give again."""
    workspace.folder.upgrade()
    record = Record(workspace.folder.path)
    for notebook, results in list(record.results.items()):
        if not workspace.is_current(results.question.context):
            del record.results[notebook]
    return record


def remove_outdated_views(workspace: Workspace) -> None:
    """The scores behind them stay, and so does any file that a user has changed."""
    folder = workspace.folder
    with folder.lock:
        folder.upgrade()
        for name, (_, context) in folder.listing().items():
            if context and not workspace.is_current(context):
                folder.remove([name])


def forget_if_edited(notebook: str, plan: Plan) -> None:
    """A notebook whose arms have been edited no longer names the scores that it did. Its views go."""
    workspace = plan.workspace
    stored = stored_question(workspace, notebook)
    if any(stored.arms.get(name) not in (None, "", key) for name, key in plan.hashes.items()):
        own = (f"{notebook}_*.ipynb", f"*/{notebook}_*", f"*/{notebook}.*")
        workspace.folder.remove_each(*own, "report.html")
        write_views(workspace)


def stored_question(workspace: Workspace, notebook: str) -> Question:
    """An empty one, if the notebook has asked none with this code, these settings and this data."""
    with suppress(UserError):
        question = Question.read(workspace.folder.path / f"questions/{notebook}.json")
        if question.context == workspace.context():
            return question
    return Question(notebook=notebook)


def write_views(workspace: Workspace, notebook: str = "") -> Record:
    """The tables that span all notebooks, and one notebook's APs."""
    folder = workspace.folder
    with folder.lock:
        record = current_record(workspace)
        if not record.results:
            folder.remove_each("results.csv", "runs.csv", "provenance.csv", "tables/scorecard.*")
            return record
        for name, table in record.views().items():
            folder.write_csv(name, table)
        if notebook in record.results:
            folder.write_csv(f"person_ap/{notebook}.csv", record.results[notebook].people)
        card = record.scorecard()
        folder.write_text(
            "tables/scorecard.tex", as_latex(verdicts.for_reading(card), "Scorecard.", record.sources)
        )
        own = card[(card["notebook"] == notebook) & (card["family"] != "paper")]
        if len(own):
            caption = (
                f"Paired differences over the test people, with Holm's correction. {verdicts.limits(own)}"
            )
            latex = as_latex(
                verdicts.for_a_paper(own),
                caption.strip(),
                own["source"].iloc[0],
                label=f"tab:{notebook}-claims",
            )
            folder.write_text(f"tables/{notebook}_claims.tex", latex)
        elif notebook:
            folder.remove_each(f"tables/{notebook}_claims.tex")
    return record
