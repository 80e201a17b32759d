"""Do stage 1's length and the feature store matter? python scripts/checks.py --seeds 0 1 2 3 4

It compares validation mAP with that of notebook 00's arm, and writes tables/checks.csv.
"""

import argparse

import pandas as pd

from unireid.study import Study


def checks(study: Study) -> pd.DataFrame:
    encoder = study.stage1()
    changed = {
        "twice the steps in stage 1": ("i2i", encoder.but(epochs=2 * encoder.epochs)),
        "the live encoder on the same views": ("t2i", study.stage2(encoder, store_gib=0)),
        "the live encoder on fresh augmentation": ("t2i", study.stage2(encoder, views=None)),
    }
    scores = study.validated(
        {"two_stage": study.stage2(encoder)} | {name: arm for name, (_, arm) in changed.items()}
    )
    gains = scores - scores.xs("two_stage", level="arm")
    rows = [
        (name, task, *gains.xs(name, level="arm")[task].agg(["mean", "min", "max", "size"]))
        for name, (task, _) in changed.items()
    ]
    return pd.DataFrame(rows, columns=["change", "task", "mean gain", "least", "most", "seeds"]).astype(
        {"seeds": int}
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--profile", "--data-root", "--out", "--device"):
        parser.add_argument(option, default=argparse.SUPPRESS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    study = Study("checks", **vars(parser.parse_args()))
    table = checks(study)
    study.workspace.folder.write_csv("tables/checks.csv", table.assign(source=study.source))
    print(table.round(2).to_string(index=False))
