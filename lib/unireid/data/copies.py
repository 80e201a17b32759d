"""Which images are copies, and so which people are one person under several names."""

from collections.abc import Iterable
from itertools import chain

import imagehash
import numpy as np
import pandas as pd
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

# What an image looks like: 256 bits of pHash, which is blind to colour, and 8 mean colours.
LOOK = [f"look{word}" for word in range(7)]
# Copies differ by so much at most. In Market-1501, two people's images are 62 bits apart or more.
BITS = 20
LEVELS = 8  # of 256


def look_of(pixels: np.ndarray) -> np.ndarray:
    image = Image.fromarray(pixels)
    bits = np.packbits(imagehash.phash(image, 16).hash)
    return np.frombuffer(bits.tobytes() + image.resize((2, 4), Image.Resampling.BOX).tobytes(), np.uint64)


def image_numbers(table: pd.DataFrame) -> np.ndarray:
    """A number for each row. Copies share theirs, even if they were resized, mirrored or saved again.

    All pairs would be too many. Copies agree in most stretches of their hash, so the rows are sorted by one
    stretch after another, and only neighbours are compared.
    """
    looks = np.ascontiguousarray(table[LOOK]).view(np.uint8)
    looks = np.vstack([looks, _mirrored(looks)])
    pixels = np.tile(table["pixels"], 2)
    stretches = (looks[:, start : start + 8].view(np.uint64).ravel() for start in range(0, 25, 2))
    pairs = []
    for key in chain([pixels[: len(table)]], stretches):
        order = key.argsort()
        near = np.flatnonzero(np.bitwise_count(key[order[1:]] ^ key[order[:-1]]) <= BITS / 2)
        first = order[near]
        second = order[near + 1]
        bits = np.bitwise_count(looks[first, :32] ^ looks[second, :32]).sum(axis=1)
        levels = np.abs(looks[first, 32:].astype(np.int16) - looks[second, 32:]).max(axis=1)
        is_read = (pixels[first] != 0) & (pixels[second] != 0)
        is_copy = (bits <= BITS) & (levels <= LEVELS) & is_read
        pairs.append([first[is_copy], second[is_copy]])
    edges = np.hstack(pairs) % len(table)
    graph = coo_array((np.ones(edges.shape[1]), edges), (len(table), len(table)))
    return connected_components(graph, directed=False)[1].astype(np.uint64)


def _mirrored(looks: np.ndarray) -> np.ndarray:
    """A mirror turns the sign of every other frequency, and swaps the left and right patches."""
    patches = looks[:, 32:].reshape(-1, 4, 2, 3)[:, :, ::-1]
    return np.hstack([looks[:, :32] ^ 0b01010101, patches.reshape(-1, 24)])


def links_of(tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Each `person` with their every `alias`, and the number of each `image` that has a copy."""
    rows = pd.concat([table[["person", "alias", "pixels", *LOOK]] for table in tables], ignore_index=True)
    rows = rows[["person", "alias"]].assign(image=image_numbers(rows))
    return rows[rows.duplicated("image", keep=False) | ~rows.duplicated(["person", "alias"])]


def linked(people: set[str], links: pd.DataFrame) -> set[str]:
    """Whoever shares an image or an alias with one of these people may be that person."""
    while True:
        theirs = links[links["person"].isin(people)]
        found = set(
            links["person"][links["image"].isin(theirs["image"]) | links["alias"].isin(theirs["alias"])]
        )
        if found <= people:
            return people
        people = people | found
