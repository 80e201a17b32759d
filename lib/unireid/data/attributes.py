"""What is known about a picture besides its person and camera. Nothing is trained on it."""

from pathlib import Path

import pandas as pd
from scipy.io import loadmat

from unireid.data.catalog import Catalog
from unireid.data.listings import OPTIONAL, REQUIRED
from unireid.utils.errors import UserError

MARKET_FILE = "market_attribute.mat"  # labelled for Lin et al., Pattern Recognition 2019
# By field: our name, and what its values 1, 2, ... mean.
MARKET_FIELDS = {
    "gender": ("gender", "male", "female"),
    "hair": ("hair", "short", "long"),
    "down": ("bottom length", "long", "short"),
    "clothes": ("bottom", "dress", "pants"),
    **{name: (name, "no", "yes") for name in ("hat", "backpack", "bag", "handbag")},
}


def attributes(catalog: Catalog, name: str, rows: pd.DataFrame) -> pd.DataFrame:
    """A column of text for each attribute known of these rows of the data set `name`."""
    if catalog.world and catalog.is_simulated(name):
        labels = pd.read_csv(catalog.world.labels(name, catalog.folder), dtype=str)
        known = labels.drop_duplicates("path").set_index("path").drop(columns=[*REQUIRED[1:], *OPTIONAL])
        keys = rows["file"].str.split("/").str[-1]
    elif catalog.root and (catalog.root / MARKET_FILE).is_file():
        known, keys = _market(catalog.root / MARKET_FILE), rows["person"]
    else:
        return rows[[]]
    return known.reindex(keys).set_axis(rows.index).dropna(axis=1, how="all")


def _market(file: Path) -> pd.DataFrame:
    try:
        splits = loadmat(file, simplify_cells=True)["market_attribute"]
        raw = pd.concat(pd.DataFrame(splits[split]) for split in ("train", "test"))
        raw.index = "market1501/" + raw["image_index"].astype(int).astype(str)
        known = {
            name: raw[field].map(dict(enumerate(words, 1))) for field, (name, *words) in MARKET_FIELDS.items()
        }
    except Exception as error:  # scipy has many ways to say that a file is damaged.
        raise UserError(f"{file} is not Market-1501's attribute file; move it away. {error!r}") from None
    for part, prefix in (("top", "up"), ("bottom", "down")):
        worn = raw.filter(regex=f"^{prefix}.") == 2
        known[f"{part} colour"] = worn.idxmax(axis=1).str.removeprefix(prefix).where(worn.any(axis=1))
    return pd.DataFrame(known)
