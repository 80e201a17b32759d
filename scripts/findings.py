"""Rewrites the tables of the manual and of `outputs/published/` from the published scores."""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

import pandas as pd

from unireid.data.roles import NEW_CAMERAS, OWN_CAMERAS
from unireid.study import Difference, Record, paper
from unireid.study.statistics import paired_interval
from unireid.study.verdicts import Verdict
from unireid.utils.files import write_csv
from unireid.views.display import flat

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "docs/findings.md", ROOT / "docs/experiments.md"]
PUBLISHED = ROOT / "outputs/published"
PROFILES = {"demo": "Simulated", "laptop_clip": "Real", "laptop_clip_2_blocks": "Real, two blocks"}
TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
METRICS = {"rank1": "Rank-1", "rank5": "Rank-5", "rank10": "Rank-10", "map": "mAP", "minp": "mINP"}
UNFREEZING = Difference(better="unfrozen", worse="two_stage")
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


def cell(row: pd.Series) -> str:
    verdict = Verdict(row.fillna("").to_dict())
    if not verdict.is_tested:
        return verdict.word
    place = {OWN_CAMERAS: "known: ", NEW_CAMERAS: "new: "}.get(row["cameras"], "")
    return f"{place}{verdict.interval} {verdict.word}"


def verdicts(family: str) -> pd.DataFrame:
    claim = ["id", "claim", "task"]
    card = published("tables/scorecard.csv").query("family == @family")
    card = card.assign(cell=card.apply(cell, axis=1))
    if family != "paper":  # Our own arms may be left out.
        card = card.dropna(subset="ours")
    cells = card.pivot_table("cell", claim, "data", "<br>".join)[list(card["data"].unique())]
    table = card.drop_duplicates(claim)[[*claim, "paper"]].join(cells.astype(object).fillna("-"), on=claim)
    return table.sort_values("id", kind="stable").drop(columns=[] if family == "paper" else "paper")


def paper_table(number: int) -> pd.DataFrame:
    """Each of the paper's benchmarks as Rank-1 / mAP, and then the average mAP of the same arms here."""
    whole = paper.table(number, paper.arms())
    table = whole.index.to_frame()[["method"]]
    for task, benchmark in whole.columns.droplevel(2).unique():
        scores = whole[task][benchmark].map("{:.1f}".format, na_action="ignore")
        table[f"{task} {benchmark}"] = scores.apply(lambda row: " / ".join(row.dropna()), axis=1)
    for profile, title in PROFILES.items():
        averages = pd.concat(results.averages for results in record(profile).results.values())
        own = averages.groupby(level=0).first().reindex(table.index.get_level_values("arm"))
        pairs = [f"{row.i2i:.1f} / {row.t2i:.1f}" for row in own.itertuples()]
        table[f"**{title}**"] = ["-" if "nan" in pair else pair for pair in pairs]
    return table


def real() -> pd.DataFrame:
    rows = published("results.csv", {name: f"`{name}`" for name in ("laptop_clip", "laptop")})
    rows = rows.query("notebook == '00'").rename(columns={"data": "profile"})
    cell = ["profile", "task", "benchmark"]
    table = rows.pivot_table("value", cell, "metric", sort=False)[list(METRICS)].rename(columns=METRICS)
    return table.assign(seeds=rows.groupby(cell)["seed"].nunique().astype(str)).reset_index()


def seeds() -> pd.DataFrame:
    rows = mean_precisions("00").query("data != 'Real, two blocks'")
    table = rows.pivot_table("value", ["data", "benchmark", "task"], "seed", sort=False).sort_index(axis=1)
    spread = {"mean": table.mean(axis=1), "standard deviation": table.std(axis=1)}
    return table.add_prefix("seed ").assign(**spread).reset_index()


def remedies() -> pd.DataFrame:
    rows = mean_precisions("08").query("data != 'Real, two blocks' and benchmark != 'cuhk01'")
    cameras = rows["benchmark"].map({"market1501": ", known cameras", "cuhk03_np": ", new cameras"})
    columns = rows["data"] + " " + rows["task"].str.upper() + cameras.fillna("")
    return rows.pivot_table("value", "arm", columns, sort=False).astype(object).fillna("-").reset_index()


def per_camera() -> pd.DataFrame:
    """The identity-trained encoder's photo mAP, frozen and unfrozen, from notebook 03."""
    rows = []
    plain = record("laptop_clip").results["03"]
    for embeddings, results in {"plain": plain, "per camera": plain.per_camera}.items():
        for benchmark, own in results.differences(UNFREEZING).query("task == 'i2i'").groupby("benchmark"):
            means = results.map.query("benchmark == @benchmark").groupby("arm")["value"].mean()
            rows.append(
                (benchmark, embeddings, means["two_stage"], means["unfrozen"], str(paired_interval(own)))
            )
    columns = ["benchmark", "embeddings", "frozen", "unfrozen", "unfreezing gains"]
    return pd.DataFrame(rows, columns=columns).sort_values("benchmark", kind="stable")


def leakage() -> pd.DataFrame:
    cells = record("demo").results["06"].differences(LEAK).groupby(["task", "benchmark"])
    rows = [(*cell, str(paired_interval(own))) for cell, own in cells]
    return pd.DataFrame(rows, columns=["task", "benchmark", "kept less removed"])


def stored(name: str) -> pd.DataFrame:
    """A table as it was published. It keeps the column `data` only if it has both kinds."""
    current = {profile: PROFILES[profile] for profile in ("demo", "laptop_clip")}
    rows = published(f"tables/{name}.csv", current).drop(columns="source").round(2).astype(str)
    rows = rows.replace({"True": "yes", "False": "NO"})
    return rows.set_index("data").reset_index(drop=rows["data"].nunique() == 1)


def tuning() -> pd.DataFrame:
    rows = stored("tuning")
    rows = rows.assign(tried=rows["value"] + ": " + rows["mAP"])
    table = rows.pivot(index=["setting", "judged by"], columns="step", values="tried")
    return table[["-1", "0", "1"]].set_axis(["lower", "middle", "higher"], axis=1).reset_index()


TABLES: dict[str, Callable[[], pd.DataFrame]] = {
    "paper1": lambda: paper_table(1),
    "paper2": lambda: paper_table(2),
    "claims": lambda: verdicts("paper"),
    "controls": lambda: verdicts("controls"),
    "ablation": lambda: verdicts("ablation").drop(columns="id"),
    "lab": lambda: verdicts("lab"),
    "premises": lambda: stored("00_premises"),
    "checks": lambda: stored("checks"),
    "origins": lambda: stored("00_origins").query("data == 'Real'").drop(columns=["data", "arm"]),
    "map_check": lambda: stored("08_map_check"),
    "costs": lambda: stored("08_costs").query("data == 'Real'").drop(columns="data"),
    **{table.__name__: table for table in (real, seeds, remedies, per_camera, leakage, tuning)},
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
