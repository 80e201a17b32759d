"""Fine-tuning from the feature cache, beside the same run without: python scripts/benchmark_finetune.py

The run is short, and its data few, so that each image comes as often as 1,000 would in the default 300 steps.
The times are those of the whole call, with loading, filling the cache, and saving.
"""

import argparse
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import pandas as pd

from unireid.finetune import arms, finetune
from unireid.speed import generated_pairs

IMAGES = 16
PEOPLE = 4
STEPS = 10


def measured(model: str, folder: Path) -> dict[str, float]:
    table = generated_pairs(folder, 2 * IMAGES)
    table = table.assign(identity=table.index % PEOPLE, split="train", caption=table["captions"])
    table = table.explode("caption")
    table["caption"] = [f"{number} {text}" for number, text in enumerate(table["caption"])]  # no two alike
    labels = folder / "labels.csv"
    table[["path", "identity", "split", "caption"]].to_csv(labels, index=False)
    seconds = {}
    for way, gib in {"cached, s": arms.CACHE_GIB, "live, s": 0}.items():
        with patch.object(arms, "CACHE_GIB", gib), tempfile.TemporaryDirectory() as out:
            began = time.perf_counter()
            finetune(model, labels, Path(out, "tuned"), steps=STEPS, blocks=2, device="cpu")
            seconds[way] = time.perf_counter() - began
    return seconds | {"times as fast": seconds["live, s"] / seconds["cached, s"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["clip", "siglip"])
    with tempfile.TemporaryDirectory() as folder:
        rows = {model: measured(model, Path(folder)) for model in parser.parse_args().models}
    print(pd.DataFrame(rows).T.round(1).to_string())
