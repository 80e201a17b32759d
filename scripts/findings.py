"""Rewrites the tables of the README, docs/findings.md and `outputs/published/` from the published scores."""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

import pandas as pd

from unireid.study import Difference, Record
from unireid.study.statistics import paired_interval
from unireid.study.verdicts import Verdict
from unireid.utils.files import write_csv
from unireid.views.display import flat

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs/findings.md"]
PUBLISHED = ROOT / "outputs/published"
PROFILES = {"demo": "Simulated", "laptop_clip": "Real"}
TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
METRICS = {"rank1": "Rank-1", "rank5": "Rank-5", "rank10": "Rank-10", "map": "mAP", "minp": "mINP"}
LEAK = Difference(better="text_domain", worse="text_domain_clean")


@cache
def record(profile: str) -> Record:
    return Record(PUBLISHED / profile)


@cache
def views(profile: str) -> dict[str, pd.DataFrame]:
    """By file name, each table that follows from the profile's published scores."""
    found = {name: table for name, table in record(profile).views().items() if len(table)}
    for notebook, results in record(profile).results.items():
        found[f"tables/{notebook}_scores.csv"] = flat(results.table, results.question.source)
    return found


def published(name: str, profiles: dict[str, str] = PROFILES) -> pd.DataFrame:
    """That table of each profile that has it, with its title in the column `data`."""
    found = []
    for profile, title in profiles.items():
        if name in views(profile):
            found.append(views(profile)[name].assign(data=title))
        elif (PUBLISHED / profile / name).exists():  # It needed the weights.
            found.append(pd.read_csv(PUBLISHED / profile / name).assign(data=title))
    return pd.concat(found, ignore_index=True)


def mean_precisions(notebook: str) -> pd.DataFrame:
    return published("results.csv").query("notebook == @notebook and metric == 'map'")


def cell(row: pd.Series, is_brief: bool) -> str:
    verdict = Verdict(row.to_dict())
    if not verdict.is_tested:
        return verdict.word
    if is_brief:
        return f"{verdict.difference:+.1f} {verdict.in_brief.replace(', after correction', '')}"
    tick = " ✓" if row["holds paper"] == "yes" else ""
    return f"{verdict.interval} {verdict.in_brief}{tick}"


def verdicts(family: str, is_brief: bool = False) -> pd.DataFrame:
    claim = ["id", "claim", "task"]
    card = published("tables/scorecard.csv").query("family == @family")
    card = card.assign(cell=card.apply(cell, axis=1, is_brief=is_brief))
    if family != "paper":  # Our own arms may be left out.
        card = card.dropna(subset="ours")
    ours = card.pivot(index=claim, columns="data", values="cell")[list(card["data"].unique())]
    table = card.drop_duplicates(claim)[[*claim, "paper"]].join(ours.astype(object).fillna("-"), on=claim)
    return table if table["paper"].any() else table.drop(columns="paper")


def domains() -> pd.DataFrame:
    """The real verdicts that take in both a seen and an unseen domain."""
    card = published("tables/scorecard.csv").query("data == 'Real'")
    apart = card["by domain"].str.extract(r"seen (?P<seen>.*); unseen (?P<unseen>.*)")
    return pd.concat([card[["id", "claim", "task"]], apart], axis=1).dropna()


def real() -> pd.DataFrame:
    rows = published("results.csv", {name: f"`{name}`" for name in ("laptop_clip", "laptop")})
    rows = rows.query("notebook == '00'").rename(columns={"data": "profile"})
    cell = ["profile", "task", "benchmark"]
    table = rows.pivot_table("value", cell, "metric", sort=False)[list(METRICS)].rename(columns=METRICS)
    return table.assign(seeds=rows.groupby(cell)["seed"].nunique().astype(str)).reset_index()


def seeds() -> pd.DataFrame:
    table = (
        mean_precisions("00").pivot_table("value", ["data", "task"], "seed", sort=False).sort_index(axis=1)
    )
    spread = {"mean": table.mean(axis=1), "standard deviation": table.std(axis=1)}
    return table.add_prefix("seed ").assign(**spread).reset_index()


def remedies() -> pd.DataFrame:
    rows = mean_precisions("08")
    table = rows.pivot_table("value", "arm", rows["data"] + " " + rows["task"].str.upper(), sort=False)
    return table.astype(object).fillna("-").reset_index()


def leakage() -> pd.DataFrame:
    cells = record("demo").results["06"].differences(LEAK).groupby(["task", "benchmark"])
    rows = [(*cell, str(paired_interval(own))) for cell, own in cells]
    return pd.DataFrame(rows, columns=["task", "benchmark", "kept less removed"])


def stored(name: str) -> pd.DataFrame:
    """A table as it was published. It keeps the column `data` only if it has both kinds."""
    rows = published(f"tables/{name}.csv").drop(columns="source").round(2).astype(str)
    rows = rows.replace({"True": "yes", "False": "NO"})
    return rows.set_index("data").reset_index(drop=rows["data"].nunique() == 1)


def tuning() -> pd.DataFrame:
    rows = stored("tuning")
    rows = rows.assign(tried=rows["value"] + ": " + rows["mAP"])
    table = rows.pivot(index=["setting", "judged by"], columns="step", values="tried")
    return table[["-1", "0", "1"]].set_axis(["lower", "middle", "higher"], axis=1).reset_index()


TABLES: dict[str, Callable[[], pd.DataFrame]] = {
    "headline": lambda: verdicts("paper", is_brief=True),
    "claims": lambda: verdicts("paper"),
    "controls": lambda: verdicts("controls"),
    "ablation": lambda: verdicts("ablation").drop(columns="id"),
    "lab": lambda: verdicts("lab"),
    "premises": lambda: stored("00_premises"),
    "checks": lambda: stored("checks"),
    "origins": lambda: stored("00_origins").query("data == 'Real'").drop(columns=["data", "arm"]),
    "map_check": lambda: stored("08_map_check"),
    "costs": lambda: stored("08_costs"),
    **{table.__name__: table for table in (real, seeds, remedies, leakage, domains, tuning)},
}


def markdown(table: pd.DataFrame) -> str:
    cells = (
        table.astype(object)
        .fillna("")
        .map(lambda cell: f"{cell:.1f}" if isinstance(cell, float) else str(cell))
    )
    cells = cells.replace({"i2i": "I2I", "t2i": "T2I"})
    lines = [
        [name.capitalize() if name.islower() else name for name in table],
        ["---"] * table.shape[1],
        *cells.to_numpy(),
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def rewritten(page: Path) -> str:
    text = page.read_text(encoding="utf-8")
    return TABLE.sub(lambda found: found[1] + markdown(TABLES[found[2]]()) + found[3], text)


if __name__ == "__main__":
    for folder in PUBLISHED.iterdir():
        for name, table in views(folder.name).items():
            write_csv(table, folder / name)
    for page in PAGES:
        page.write_text(rewritten(page), encoding="utf-8")
