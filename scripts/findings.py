"""Rewrites the tables of the README and docs/findings.md from `outputs/published/`."""

import re
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from unireid.study.profiles import load_profile
from unireid.study.sheets import read_csv
from unireid.study.verdicts import differences_of, paired_interval

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs/findings.md"]
PROFILES = {"demo": "Simulated", "laptop": "Real"}
TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
METRICS = {"rank1": "Rank-1", "rank5": "Rank-5", "rank10": "Rank-10", "map": "mAP", "minp": "mINP"}
ON_OTHER_ARMS = "Tested on other arms"
LEAK = {"text_domain": 1.0, "text_domain_clean": -1.0}
FREEZING = {
    "RDE's": {"rde_large_frozen": 1.0, "rde_large": -1.0},
    "identity": {"two_stage": 1.0, "unfrozen": -1.0},
}


def published(file: str) -> pd.DataFrame:
    """That file of each profile that has it, as text, with the column `data`."""
    files = {title: ROOT / "outputs/published" / name / file for name, title in PROFILES.items()}
    return pd.concat(read_csv(each, []).assign(data=title) for title, each in files.items() if each.exists())


def mean_precisions(notebook: str) -> pd.DataFrame:
    rows = published("results.csv").astype({"value": float})
    return rows[(rows["notebook"] == notebook) & (rows["metric"] == "map")]


def people_of(notebook: str) -> pd.DataFrame:
    return published(f"person_ap/{notebook}.csv").astype({"queries": int, "ap": float})


def difference(people: pd.DataFrame, weights: dict[str, float]) -> str:
    return interval(*paired_interval(differences_of(people, weights)))


def interval(estimate: float, low: float, high: float) -> str:
    return f"{estimate:+.1f} [{low:+.1f}, {high:+.1f}]"


def verdicts(ids: str, is_brief: bool = False) -> pd.DataFrame:
    def cell(row: pd.Series) -> str:
        if row["verdict"] == "not tested":
            return "not tested"
        numbers = row[["ours", "low", "high"]].astype(float)
        size = f"{numbers['ours']:+.1f}" if is_brief else interval(*numbers)
        marks = "†" * (ON_OTHER_ARMS in row["note"]) + "‡" * (row["seeds"] == "1")
        return f"{size} {row['verdict']} {marks}".strip()

    card = published("tables/scorecard.csv")
    card = card[card["id"].str.fullmatch(ids)]
    card = card.assign(cell=card.apply(cell, axis=1), task=card["task"].replace({"i2i": "I2I", "t2i": "T2I"}))
    claim = ["id", "claim", "task"]
    ours = card.pivot(index=claim, columns="data", values="cell").reindex(columns=list(PROFILES.values()))
    table = card.drop_duplicates(claim)[[*claim, "paper"]].join(ours.astype(object).fillna("-"), on=claim)
    return table if table["paper"].any() else table.drop(columns="paper")


def real() -> pd.DataFrame:
    rows = published("results.csv").astype({"value": float}).query("data == 'Real' and notebook == '00'")
    table = rows.pivot_table("value", ["task", "benchmark"], "metric", sort=False)
    return table[list(METRICS)].rename(columns=METRICS).reset_index()


def seeds() -> pd.DataFrame:
    rows = mean_precisions("00")
    table = rows.pivot_table("value", ["data", "task", "benchmark"], "seed", sort=False)
    return table.sort_index(axis=1).add_prefix("seed ").reset_index()


def remedies() -> pd.DataFrame:
    table = mean_precisions("08").pivot_table("value", "arm", ["data", "task"], sort=False)
    table = table.reindex(pd.MultiIndex.from_product([PROFILES.values(), ["i2i", "t2i"]]), axis=1)
    table = table.dropna(axis=1, how="all")
    return table.set_axis([f"{data}, {task.upper()}" for data, task in table], axis=1).reset_index()


def leakage() -> pd.DataFrame:
    cells = people_of("06").groupby(["data", "task", "benchmark"], sort=False)
    return pd.DataFrame(
        [(*cell, difference(own, LEAK)) for cell, own in cells],
        columns=["data", "task", "benchmark", "kept less removed"],
    )


def sites() -> pd.DataFrame:
    """What freezing does to photo queries, apart for the cameras that stage 2's target shares."""
    where = {name: set(each.people) for name, each in load_profile("demo").world.sets.items()}
    people = people_of("03").query("data == 'Simulated' and task == 'i2i'")
    is_shared = people.apply(lambda row: bool(where[row["target"]] & where[row["benchmark"]]), axis=1)
    parts = {"at the target's site": people[is_shared], "at other sites": people[~is_shared]}
    return pd.DataFrame(
        {"encoder": encoder} | {place: difference(own, weights) for place, own in parts.items()}
        for encoder, weights in FREEZING.items()
    )


def cosines() -> pd.DataFrame:
    tables = published("tables/08_cosines.csv").drop(columns="source").set_index(["comparison", "data"])
    last = tables.apply(lambda by_epoch: by_epoch.dropna().rename(int).sort_index().iloc[-1], axis=1)
    return last.unstack(sort=False).reset_index()


def made() -> pd.DataFrame:
    def listed(cells: pd.Series) -> str:
        return " ".join(sorted(set(" ".join(cells).split())))

    rows = published("provenance.csv").rename(columns={"notebook": "notebooks", "trained_by": "trained by"})
    machines = rows.groupby(["data", "seed", "hardware"])[["notebooks", "trained by"]]
    return machines.agg(listed).reset_index().sort_values("data", ascending=False, kind="stable")


def of_the_lab(name: str) -> pd.DataFrame:
    table = published(f"tables/08_{name}.csv").drop(columns="source")
    return table.set_index("data").reset_index()


TABLES: dict[str, Callable[[], pd.DataFrame]] = {
    "headline": lambda: verdicts(r"4\.\d\w?", is_brief=True),
    "claims": lambda: verdicts(r"4\.\d\w?"),
    "controls": lambda: verdicts(r".* control"),
    "lab": lambda: verdicts(r"lab \w"),
    "dial": lambda: of_the_lab("dial_trend"),
    "costs": lambda: of_the_lab("costs"),
    **{table.__name__: table for table in (real, seeds, remedies, leakage, sites, cosines, made)},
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
