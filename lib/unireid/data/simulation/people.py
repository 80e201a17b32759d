"""Who a simulated person is, how they look in one image, and how a caption describes that.

The paper's premise lives here: words can name only some of what lasts, and they also name what does not.
"""

from bisect import bisect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

Colour = tuple[int, ...]
COLOURS: dict[str, Colour] = {
    "black": (32, 32, 36),
    "white": (228, 228, 224),
    "grey": (128, 130, 134),
    "blue": (48, 84, 168),
    "red": (186, 44, 48),
    "green": (56, 132, 76),
    "yellow": (222, 196, 62),
    "brown": (112, 76, 48),
    "pink": (226, 142, 170),
    "purple": (112, 62, 148),
    "blond": (206, 176, 108),
}
# Relative frequencies. A few colours prevail, as in a winter street, so many people share a description.
TOP_COLOURS = {"black": 36, "white": 16, "grey": 9, "blue": 16, "red": 4}
TOP_COLOURS |= dict.fromkeys(["green", "yellow", "pink", "purple"], 1)
BOTTOM_COLOURS = {"black": 36, "blue": 25, "grey": 4, "brown": 1, "white": 1}
SHOE_COLOURS = {"black": 36, "white": 6, "brown": 1}
HAIR_COLOURS = {"black": 49, "brown": 6, "blond": 1, "grey": 1}
BRIGHT_COLOURS = dict.fromkeys(["red", "green", "yellow", "pink", "purple"], 1)  # so that small things show
SPREAD = 22  # of a garment's exact shade around the colour that names it


@dataclass(frozen=True)
class Item:
    kind: str
    colour: str
    shade: Colour  # the exact colour, which no word gives away


@dataclass(frozen=True)
class Person:
    # Lasting, and named by captions
    woman: bool
    hair: Item
    top: Item
    bottom: Item
    shoes: Item
    # Lasting, and never named
    skin: Colour
    build: float
    leg_share: float
    pattern: str
    pattern_size: float
    pattern_shade: Colour
    # Owned, but not in every image
    bag: Item
    umbrella: Item
    shirt: Item  # shows under an open jacket


@dataclass(frozen=True)
class Look:
    """What comes and goes between images of one person."""

    bag: bool
    umbrella: bool
    open_jacket: bool


def pick(rng: np.random.Generator, frequencies: Mapping[str, float]) -> str:
    limits = list(accumulate(frequencies.values()))
    return list(frequencies)[bisect(limits, rng.random() * limits[-1])]


def shaded(rng: np.random.Generator, colour: Colour, spread: float) -> Colour:
    lightness, *tints = rng.normal(0, spread, 4).tolist()
    values = (int(value + lightness + tint / 2) for value, tint in zip(colour, tints, strict=True))
    return tuple(min(max(value, 0), 255) for value in values)


def invent_person(rng: np.random.Generator) -> Person:
    def item(kinds: Mapping[str, float], colours: Mapping[str, float]) -> Item:
        colour = pick(rng, colours)
        return Item(pick(rng, kinds), colour, shaded(rng, COLOURS[colour], SPREAD))

    woman = bool(rng.random() < 0.5)
    top = item({"t-shirt": 2, "sweater": 1, "jacket": 12, "coat": 1}, TOP_COLOURS)
    tone = rng.random()
    return Person(
        woman=woman,
        hair=item({"short": 1, "long": 9 if woman else 0.03}, HAIR_COLOURS),
        top=top,
        bottom=item({"trousers": 24, "shorts": 1, "skirt": 4 * woman}, BOTTOM_COLOURS),
        shoes=item({"shoes": 1}, SHOE_COLOURS),
        skin=(int(110 + 130 * tone), int(74 + 126 * tone), int(52 + 120 * tone)),
        build=rng.uniform(0.8, 1.25) - 0.08 * woman,
        leg_share=rng.uniform(0.42, 0.52),
        pattern=pick(rng, {"plain": 1, "across": 1, "down": 1, "band": 1, "dots": 1}),
        pattern_size=rng.random(),
        pattern_shade=shaded(rng, top.shade, 40),
        bag=item({"backpack": 1, "handbag": 1}, BRIGHT_COLOURS),
        umbrella=item({"umbrella": 1}, BRIGHT_COLOURS),
        shirt=item({"shirt": 1}, BRIGHT_COLOURS),
    )


def in_shadows(person: Person, spread: float, rng: np.random.Generator) -> Person:
    """As in one image, where shadows and reflections shift each colour in a way that nothing gives away."""
    shifted = {}
    for name in ("hair", "top", "bottom", "shoes"):
        item = getattr(person, name)
        shifted[name] = replace(item, shade=shaded(rng, item.shade, spread))
    return replace(person, skin=shaded(rng, person.skin, spread), **shifted)


def invent_look(person: Person, habit: np.ndarray, change: float, rng: np.random.Generator) -> Look:
    """Each thing follows the `habit` (three uniform numbers), or with chance `change` is drawn anew."""
    bag, umbrella, jacket = np.where(rng.random(3) < change, rng.random(3), habit).tolist()
    return Look(bag < 0.45, umbrella < 0.15, jacket < 0.5 and person.top.kind in ("jacket", "coat"))


# Of `traits`, the lasting ones that captions name.
DESCRIBED = ["gender", "hair", "hair colour", "top", "top colour", "bottom", "bottom colour", "shoe colour"]


def traits(person: Person, look: Look) -> dict[str, str]:
    """The truth about one image, whatever its captions say."""
    return {
        "top": person.top.kind,
        "top colour": person.top.colour,
        "bottom": person.bottom.kind,
        "bottom colour": person.bottom.colour,
        "hair": person.hair.kind,
        "hair colour": person.hair.colour,
        "shoe colour": person.shoes.colour,
        "gender": "female" if person.woman else "male",
        "pattern": person.pattern,
        **{name.replace("_", " "): "yes" if is_there else "no" for name, is_there in vars(look).items()},
    }


SYNONYMS = {
    "woman": ("woman", "lady", "woman", "person"),
    "man": ("man", "guy", "man", "person"),
    "t-shirt": ("t-shirt", "tee", "short-sleeved top"),
    "sweater": ("sweater", "jumper", "long-sleeved top"),
    "coat": ("coat", "long coat", "overcoat"),
    "trousers": ("trousers", "pants", "long pants"),
    "shoes": ("shoes", "sneakers"),
    "backpack": ("backpack", "rucksack"),
    "handbag": ("handbag", "shoulder bag", "bag"),
    "grey": ("grey", "gray"),
}
WRONG_COLOUR = 0.06


def describe(person: Person, look: Look, detail: float, rng: np.random.Generator) -> str:
    """`detail` is the chance that a lesser trait is mentioned. The top always is."""

    def one_of(*choices: str) -> str:
        return choices[rng.integers(len(choices))]

    def word(name: str) -> str:
        return one_of(*SYNONYMS.get(name, (name,)))

    def colour(item: Item) -> str:
        return word(pick(rng, TOP_COLOURS) if rng.random() < WRONG_COLOUR else item.colour)

    def phrase(item: Item) -> str:
        article = "" if item.kind in ("trousers", "shorts", "shoes") else "a "
        return f"{article}{colour(item)} {word(item.kind)}"

    def mentioned(salient: bool = False) -> bool:
        return rng.random() < ((1 + detail) / 2 if salient else detail)

    clothes = [phrase(person.top)]
    if look.open_jacket and mentioned():
        clothes[0] += f" {one_of('open over', 'worn open with')} {phrase(person.shirt)}"
    if mentioned(salient=True):
        clothes.append(phrase(person.bottom))
    if mentioned():
        clothes.append(phrase(person.shoes))
    if rng.random() < 0.3:
        rng.shuffle(clothes)
    things = ((person.bag, look.bag), (person.umbrella, look.umbrella))
    carried = [phrase(item) for item, present in things if present and mentioned(salient=True)]

    subject = f"{one_of('A', 'The', 'This')} {word('woman' if person.woman else 'man')}"
    if mentioned():
        subject += f" with {person.hair.kind} {colour(person.hair)} hair"
    text = f"{subject} {one_of('wears', 'is wearing', 'is dressed in', 'walks by in')} {_listed(clothes)}."
    if carried:
        pronoun = "She" if person.woman else "He"
        text += f" {pronoun} {one_of('carries', 'has', 'is carrying')} {_listed(carried)}."
    return text


def _listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
