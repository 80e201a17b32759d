"""Tells which layout a path has, and hands it to that layout's reader."""

from pathlib import Path

import pandas as pd

from unireid.data.folders import read_folders
from unireid.data.listings import listings_in, read_listing
from unireid.data.public import read_public, recognise
from unireid.data.reading import Reading, absolute, warn_of
from unireid.utils.errors import UserError, printable


def read_dataset(path: str | Path) -> pd.DataFrame:
    """Read a CSV or JSON file, or a data set's folder: `path, identity, camera, split, captions`."""
    reading = read(path).checked()
    warn_of(reading.left_out)
    table = reading.table
    return table[["path", "identity", "camera", "split"]].assign(captions=table["captions"].tolist())


def read(path: str | Path) -> Reading:
    """By the first rule that fits: a public set in its usual folder, a listing, or the folders."""
    path = absolute(path)
    if not path.exists():
        raise UserError(printable(f"{path} does not exist."))
    if public := recognise(path):
        return read_public(*public)
    if path.is_file():
        return read_listing(path, Reading(path.parent))
    listings = listings_in(path)
    if len(listings) > 1:
        names = " and ".join(file.name for file in listings)
        raise UserError(f"In {path}, {names} list images. Give the path of the one that you mean.")
    reading = Reading(path)
    reading.watch(path)
    if not listings:
        return read_folders(reading)
    read_listing(listings[0], reading).checked()
    if len(reading.table) < len(list(Reading(path).images_in(path))) / 2:
        raise UserError(
            f"{listings[0]} lists less than half of the images beside it. Give its path if you mean it, or "
            "else move it away."
        )
    return reading
