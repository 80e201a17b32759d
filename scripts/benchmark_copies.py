"""How many copies of a data set's images are found, and how many other images are taken for copies."""

import argparse
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from unireid.data.copies import LOOK, image_numbers, look_of
from unireid.data.images import read_image
from unireid.data.readers import read
from unireid.data.table import COMPARED_AT

CHANGES = [(1, 95), (1, 75), (1, 50), (1, 30), (2, 75), (0.75, 75), (0.5, 75)]  # a scale and a JPEG quality
SAMPLE = 2000


def measure(data: Path) -> pd.Series:
    table = read(data).checked().inspect("data").table
    groups = table[table.duplicated("image", keep=False)].groupby("image")
    found = {
        "images": len(table),
        "groups taken for copies": groups.ngroups,
        "of them, with equal pixels": (groups["pixels"].nunique() == 1).sum(),
        "of them, with two identities": (groups["identity"].nunique() > 1).sum(),
        "of them, with two cameras": (groups["camera"].nunique() > 1).sum(),
    }
    sample = table.sample(min(SAMPLE, len(table)), random_state=0)
    for scale, quality in CHANGES:
        copies = pd.DataFrame([_look_of_copy(path, scale, quality) for path in sample["path"]], columns=LOOK)
        copies["pixels"] = np.arange(1, len(copies) + 1, dtype=np.uint64)
        numbers = image_numbers(pd.concat([table, copies]))
        is_found = numbers[len(table) :] == numbers[sample.index]
        found[f"% found at scale {scale}, quality {quality}"] = 100 * is_found.mean()
    return pd.Series(found)


def _look_of_copy(path: str, scale: float, quality: int) -> np.ndarray:
    file = BytesIO()
    with Image.open(path) as image:
        size = round(scale * image.width), round(scale * image.height)
        image.convert("RGB").resize(size).save(file, "jpeg", quality=quality)
    return look_of(read_image(file, COMPARED_AT))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a data set's folder or listing")
    print(measure(parser.parse_args().data).round(2).to_string())
