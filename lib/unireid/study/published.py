"""The verdicts on real people that come with the package, so that showing them needs no data."""

import pandas as pd

from unireid.study.verdicts import NUMBERS
from unireid.utils.errors import UserError
from unireid.utils.files import shipped


def published_verdicts(notebook: str) -> pd.DataFrame:
    """That notebook's tested rows of the scorecard."""
    card = pd.read_csv(shipped("outputs") / "published/laptop_clip/tables/scorecard.csv", dtype=str)
    card = card.astype(dict.fromkeys(NUMBERS, float)).dropna(subset="ours")
    card = card[card["notebook"] == notebook]
    if card.empty:
        raise UserError(f"No verdict is published for notebook {notebook}.")
    return card.fillna("")
