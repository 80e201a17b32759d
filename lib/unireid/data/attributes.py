"""What is known about an image besides its person and camera. Nothing is trained on it."""

import pandas as pd

from unireid.data import market_attributes
from unireid.data.benchmarks import Benchmark
from unireid.data.catalog import Catalog
from unireid.data.listings import COLUMNS


def labelled(catalog: Catalog, benchmark: Benchmark, rows: pd.DataFrame) -> pd.DataFrame:
    """These rows of the benchmark with their attributes, and with no person for a distractor."""
    is_nobody = rows["identity"].isin(catalog.dataset(benchmark.name).distractors)
    return rows.assign(person=rows["person"].mask(is_nobody)).join(attributes(catalog, benchmark.name, rows))


def attributes(catalog: Catalog, name: str, rows: pd.DataFrame) -> pd.DataFrame:
    """A column of text for each attribute known of these rows of the data set `name`."""
    if catalog.world and name in catalog.world.sets:
        labels = pd.read_csv(catalog.world.labels(name, catalog.folder), dtype=str)
        known = labels.drop_duplicates("path").set_index("path", drop=False).drop(columns=COLUMNS)
        keys = rows["file"].str.split("/").str[-1]
    elif catalog.root and (file := catalog.root / market_attributes.FILE).is_file():
        known = market_attributes.read(file)
        keys = rows["person"]
    else:
        return rows[[]]
    return known.reindex(keys).set_axis(rows.index).dropna(axis=1, how="all")
