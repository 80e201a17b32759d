"""Market-1501's attributes, labelled for Lin et al. (Pattern Recognition, 2019), and captions from them."""

import random
from pathlib import Path

import pandas as pd
from scipy.io import loadmat

from unireid.data.table import CAPTIONS
from unireid.utils.errors import UserError

FILE = "market_attribute.mat"
SOURCE = "https://github.com/vana77/Market-1501_Attribute"
TEMPLATED = "† captions made from attributes"
# By field: our name, and what its values 1, 2, ... mean.
FIELDS = {
    "gender": ("gender", "male", "female"),
    "hair": ("hair", "short", "long"),
    "up": ("sleeves", "long", "short"),
    "down": ("bottom length", "long", "short"),
    "clothes": ("bottom", "dress", "pants"),
    **{name: (name, "no", "yes") for name in ("hat", "backpack", "bag", "handbag")},
}
FRAMES = [
    "A {who} with {hair} hair is wearing {clothes}.",
    "The {who} wears {clothes}, and has {hair} hair.",
    "This {hair}-haired {who} is dressed in {clothes}.",
]


def read(file: Path) -> pd.DataFrame:
    """By person, a column of text for each attribute."""
    try:
        splits = loadmat(file, simplify_cells=True)["market_attribute"]
        raw = pd.concat(pd.DataFrame(splits[split]) for split in ("train", "test"))
        raw.index = "market1501/" + raw["image_index"].astype(int).astype(str)
        known = {name: raw[field].map(dict(enumerate(words, 1))) for field, (name, *words) in FIELDS.items()}
    except Exception as error:  # scipy has many ways to say that a file is damaged.
        raise UserError(f"{file} is not Market-1501's attribute file; move it away. {error!r}") from None
    for part, prefix in (("top", "up"), ("bottom", "down")):
        worn = raw.filter(regex=f"^{prefix}.") == 2
        known[f"{part} colour"] = worn.idxmax(axis=1).str.removeprefix(prefix).where(worn.any(axis=1))
    return pd.DataFrame(known)


def with_captions(table: pd.DataFrame, file: Path) -> pd.DataFrame:
    """One for each image. Attributes belong to a person, so their captions differ only in wording."""
    known = read(file).fillna("").to_dict("index")
    captions = [
        [caption(known[person], random.Random(Path(path).name))] if person in known else []
        for person, path in zip(table["person"], table["path"], strict=True)
    ]
    return table.assign(captions=pd.array(captions, CAPTIONS))


def caption(traits: dict, wording: random.Random) -> str:
    who, pronoun = ("man", "He") if traits["gender"] == "male" else ("woman", "She")
    length = traits["bottom length"]
    top = f"a {traits['top colour']} {traits['sleeves']}-sleeved {wording.choice(['shirt', 'top'])}"
    bottom = f"{traits['bottom colour']} {'shorts' if length == 'short' else 'pants'}"
    if traits["bottom"] == "dress":
        bottom = f"a {length} {traits['bottom colour']} skirt"
    clothes = f"{top}, {bottom} and a hat" if traits["hat"] == "yes" else f"{top} and {bottom}"
    said = wording.choice(FRAMES).format(who=who, hair=traits["hair"], clothes=clothes)
    if carried := [f"a {name}" for name in ("backpack", "bag", "handbag") if traits[name] == "yes"]:
        said += f" {pronoun} {wording.choice(['carries', 'has'])} {' and '.join(carried)}."
    return " ".join(said.split())
