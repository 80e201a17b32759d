"""The verdicts on real people that come with the package, so that showing them needs no data."""

import pandas as pd

from unireid.study.verdicts import NUMBERS
from unireid.utils.errors import UserError
from unireid.utils.files import shipped

# A notebook's verdicts come from the first of these studies that has them.
STUDIES = {
    "laptop_clip": "CLIP's whole image encoder trained",
    "laptop_clip_2_blocks": "only the last two blocks of CLIP's image encoder trained",
}


def published_verdicts(notebook: str) -> tuple[pd.DataFrame, str]:
    """That notebook's tested rows of the scorecard, and in words what was trained."""
    for name, about in STUDIES.items():
        card = pd.read_csv(shipped("outputs") / f"published/{name}/tables/scorecard.csv", dtype=str)
        card = card.astype(dict.fromkeys(NUMBERS, float)).dropna(subset="ours")
        card = card[card["notebook"] == notebook].fillna("")
        if len(card):
            return card, about
    raise UserError(f"No verdict is published for notebook {notebook}.")
