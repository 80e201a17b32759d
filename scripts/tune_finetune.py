"""Which blocks should `finetune` train, and at what rate? python scripts/tune_finetune.py --data-root DIR

Some of CUHK03-NP's people stand in for a user's own, and 100 of its other training people judge the result.
Every combination of the options is tried, and the time leaves out the scoring.
"""

import argparse
import tempfile
import time
from itertools import product
from pathlib import Path

import pandas as pd

from unireid.assess import assess
from unireid.data import read_dataset
from unireid.finetune import finetune
from unireid.utils.memory import keep_memory

JUDGES = 100
COLUMNS = ["path", "identity", "camera", "split"]


def split(table: pd.DataFrame, count: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """So many people to train on, and the judges. Test people are trained on only if the others run out."""
    people = table.drop_duplicates("identity").sample(frac=1, random_state=0)
    people = people.sort_values("split", key=lambda split: split != "train", kind="stable")["identity"]
    if JUDGES + count > len(people):
        raise SystemExit(f"This set has only {len(people) - JUDGES} people to train on.")
    judges = table[table["identity"].isin(people[:JUDGES])].groupby(["identity", "camera"]).head(3)
    trained = table[table["identity"].isin(people[JUDGES : JUDGES + count])]
    return trained.assign(split="train"), judges.assign(split="test")


def tried(table: pd.DataFrame, model: str, people: int, **settings: object) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, f"{name}.csv") for name in ("trained", "judges")]
        for rows, file in zip(split(table, people), files, strict=True):
            rows[COLUMNS].to_csv(file, index=False)
        began = time.perf_counter()
        finetune(model, files[0], Path(scratch, "tuned"), **settings)
        minutes = (time.perf_counter() - began) / 60
        scores = assess(Path(scratch, "tuned"), files[1])
    return {"minutes": round(minutes, 1), "mAP": round(float(scores["map"].iloc[0]), 1)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", type=Path, required=True)
    parser.add_argument("--model", nargs="+", default=["clip", "siglip"])
    parser.add_argument("--people", nargs="+", type=int, default=[100, 600])
    parser.add_argument(
        "--blocks", nargs="+", type=lambda word: word if word == "all" else int(word), default=[2, "all"]
    )
    parser.add_argument("--steps", nargs="+", type=int, default=[300])
    parser.add_argument("--rate", nargs="+", type=float, default=[None])
    choices = vars(parser.parse_args())
    keep_memory()  # as the command does
    table = read_dataset(choices.pop("data_root") / "cuhk03-np")
    for values in product(*choices.values()):
        settings = dict(zip(choices, values, strict=True))
        print(settings | tried(table, **settings), flush=True)
