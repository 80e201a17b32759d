"""Rewrites the tables of the README and docs/findings.md from `outputs/published/`."""

import re
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from unireid.study import scorecard
from unireid.study.verdicts import differences_of, paired_interval
from unireid.utils.files import read_csv

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs/findings.md"]
PUBLISHED = ROOT / "outputs/published"
PROFILES = {"demo": "Simulated", "laptop_clip": "Real"}
TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
METRICS = {"rank1": "Rank-1", "rank5": "Rank-5", "rank10": "Rank-10", "map": "mAP", "minp": "mINP"}
LEAK = {"text_domain": 1.0, "text_domain_clean": -1.0}
CLAIMS = r"4\.\d\w?"


def published(file: str, profiles: dict[str, str] = PROFILES) -> pd.DataFrame:
    """That file of each profile that has it, as text, with its title in the column `data`."""
    files = {title: PUBLISHED / name / file for name, title in profiles.items()}
    return pd.concat(read_csv(each, []).assign(data=title) for title, each in files.items() if each.exists())


def mean_precisions(notebook: str) -> pd.DataFrame:
    rows = published("results.csv").astype({"value": float})
    return rows[(rows["notebook"] == notebook) & (rows["metric"] == "map")]


def cards(ids: str) -> pd.DataFrame:
    card = published("tables/scorecard.csv")
    return card[card["id"].str.fullmatch(ids)].replace({"task": {"i2i": "I2I", "t2i": "T2I"}})


def cell(row: pd.Series, is_brief: bool) -> str:
    if not row["ours"]:
        return row["verdict"]
    ours, low, high = row[["ours", "low", "high"]].astype(float)
    size = f"{ours:+.1f}" if is_brief else f"{ours:+.1f} [{low:+.1f}, {high:+.1f}]"
    words = scorecard.in_words(row)
    words = (
        words.replace(", after correction", "") if is_brief else words + " ✓" * (row["holds paper"] == "yes")
    )
    return f"{size} {words}"


def verdicts(ids: str, is_brief: bool = False) -> pd.DataFrame:
    card, claim = cards(ids), ["id", "claim", "task"]
    card = card.assign(cell=card.apply(cell, axis=1, is_brief=is_brief))
    card = card[card["ours"] != ""] if ids != CLAIMS else card  # Our own arms may be left out.
    ours = card.pivot(index=claim, columns="data", values="cell")[list(card["data"].unique())]
    table = card.drop_duplicates(claim)[[*claim, "paper"]].join(ours.astype(object).fillna("-"), on=claim)
    return table if table["paper"].any() else table.drop(columns="paper")


def domains() -> pd.DataFrame:
    """The real verdicts that take in both a seen and an unseen domain."""
    card = cards(".*").query("data == 'Real'")
    apart = card["by domain"].str.extract(r"seen (?P<seen>.*); unseen (?P<unseen>.*)")
    return pd.concat([card[["id", "claim", "task"]], apart], axis=1).dropna()


def real() -> pd.DataFrame:
    rows = published("results.csv", {name: f"`{name}`" for name in ("laptop_clip", "laptop")})
    rows = rows.astype({"value": float}).query("notebook == '00'").rename(columns={"data": "profile"})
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
    people = pd.read_parquet(PUBLISHED / "demo/person_ap", filters=[("notebook", "==", "06")])
    cells = people.groupby(["task", "benchmark"], sort=False)
    return pd.DataFrame(
        [(*cell, str(paired_interval(differences_of(own, LEAK)))) for cell, own in cells],
        columns=["task", "benchmark", "kept less removed"],
    )


def stored(name: str) -> pd.DataFrame:
    """A table as it was published. It keeps the column `data` only if it has both kinds."""
    rows = published(f"tables/{name}.csv").drop(columns="source").replace({"True": "yes", "False": "NO"})
    return rows.set_index("data").reset_index(drop=rows["data"].nunique() == 1)


def tuning() -> pd.DataFrame:
    rows = stored("tuning")
    rows = rows.assign(tried=rows["value"] + ": " + rows["mAP"])
    table = rows.pivot(index=["setting", "judged by"], columns="step", values="tried")
    return table[["-1", "0", "1"]].set_axis(["lower", "middle", "higher"], axis=1).reset_index()


TABLES: dict[str, Callable[[], pd.DataFrame]] = {
    "headline": lambda: verdicts(CLAIMS, is_brief=True),
    "claims": lambda: verdicts(CLAIMS),
    "controls": lambda: verdicts(r".* control"),
    "ablation": lambda: verdicts("ablation").drop(columns="id"),
    "lab": lambda: verdicts(r"lab \w"),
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
    for page in PAGES:
        page.write_text(rewritten(page), encoding="utf-8")
