"""Generated listings of the two largest sets, at a tenth and at full size. One has tiny pictures too."""

import argparse
import hashlib
import io
import json
import tempfile
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import psutil
import torch
from PIL import Image

from unireid.data.catalog import Catalog
from unireid.data.loader import Loader
from unireid.data.roles import Roles
from unireid.data.sampling import a_few_of_each
from unireid.data.table import HASHES
from unireid.models.tokenizer import Tokenizer
from unireid.speed import in_fresh_process
from unireid.study.profiles import load_profile
from unireid.training.arms import Stage1
from unireid.training.batches import Stage1Batches
from unireid.training.dynamix import moved_centroids, plan_partners, relabelled
from unireid.training.recipes import DynaMix
from unireid.training.stage1 import Centroids

SETS = {"synth_pedes": (4_791_711, 312_321), "luperson_nl": (10_000_000, 430_000)}  # pictures, people
TRACKS_IN_A_VIDEO, STEPS, WORKERS = 20, 400, 2
CAPTION = (
    "A person with short dark hair walks by in a long green coat, blue jeans and white shoes, number {}."
)
CPU = torch.device("cpu")


def measure(tiny: bool) -> pd.DataFrame:
    results = {}
    for name, size in SETS.items():
        for label, shrink in {"tiny": 2000}.items() if tiny else {"a tenth": 10, "full": 1}.items():
            with tempfile.TemporaryDirectory() as root:
                _write_listing(name, Path(root), *(count // shrink for count in size))
                results[name, label] = in_fresh_process(_measure, name, Path(root))
    with tempfile.TemporaryDirectory() as root:
        _write_pictures(Path(root), *(count // (5000 if tiny else 10) for count in SETS["luperson_nl"]))
        results["luperson_nl", "with files"] = in_fresh_process(_measure, "luperson_nl", Path(root), True)
    return pd.DataFrame(results)


def _write_pictures(root: Path, pictures: int, people: int) -> None:
    """Of one pixel each, whose colour is the picture's number."""
    _write_listing("luperson_nl", root, pictures, people)
    listing, template = root / "luperson_nl/list.txt", io.BytesIO()
    Image.new("RGB", (1, 1)).save(template, "bmp")
    for number, name in enumerate(listing.read_text().split()):
        (file := listing.parent / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(template.getvalue()[:-4] + number.to_bytes(4, "little"))
    listing.unlink()


def _write_listing(name: str, root: Path, pictures: int, people: int) -> None:
    rows = ((number, number * people // pictures) for number in range(pictures))
    (root / name).mkdir()
    if name == "luperson_nl":
        with (root / name / "list.txt").open("w") as file:
            file.writelines(
                f"country/city/video{who // TRACKS_IN_A_VIDEO:06d}/{who:06d}_{n:07d}_00.jpg\n"
                for n, who in rows
            )
        return
    with (root / name / "synthpedes-dataset.json").open("w") as file:
        for n, who in rows:
            captions = [CAPTION.format(n + more) for more in range(2 + n % 2)]
            record = {"id": who, "file_path": f"Part1/{who}/{n}.jpg", "captions": captions}
            file.write(",["[n == 0] + json.dumps(record | {"prompt_caption": captions[:1]}))
        file.write("]")


def _measure(name: str, root: Path, has_files: bool = False) -> dict[str, float]:
    result, profile, began = {}, load_profile("paper"), time.perf_counter()

    def lap(what: str) -> None:
        nonlocal began
        result[f"{what}, s"], began = time.perf_counter() - began, time.perf_counter()

    roles = Roles(multi_camera=(name,), i2i=(name,), t2i=(name,))
    # Where there is only a listing, each path stands in for its picture.
    stand_in = mock.patch.multiple("unireid.data.table", _hashes=_made_up_hashes, MANY=2**62)
    with nullcontext() if has_files else stand_in:
        for what in ("indexing", "opening the index again"):
            table = Catalog(roles, root, None, root / "index").training([name])
            lap(what)

    image = profile.image.but(size=(16, 16))
    arm = Stage1.parse(dict(profile.stage1) | {"image": image, "multi_camera": [name]})
    batches = Stage1Batches(
        arm, table, table if name == "synth_pedes" else None, Tokenizer(profile.stage2.text)
    )
    for photos in (batches.images, getattr(batches, "side_images", batches.images)):
        photos.decoded.decode = _blank
    del table
    lap("building the sampler")
    for step in range(STEPS):
        batches[0, step]
    lap(f"{STEPS} batches")
    _update_centroids(batches)
    lap("centroids, relabelling and planning")

    loader = Loader(batches)
    loader.workers = WORKERS
    for _ in loader([(0, step) for step in range(STEPS)], CPU):
        pass
    own = max(child.memory_full_info().uss for child in psutil.Process().children())
    return result | {"a worker's own memory, GiB": own / 2**30}


def _update_centroids(batches: Stage1Batches) -> None:
    """An epoch's work on both kinds of centroid, less the encoder: 4 pictures a person, of 768 numbers."""
    sampler, settings, rng = batches.sampler, DynaMix(), np.random.default_rng(0)
    rows = np.sort(a_few_of_each(sampler.person, settings.pictures, rng))
    embeddings, labels = torch.empty(len(rows), 768, dtype=torch.half), sampler.person[rows]
    centroids = Centroids(sampler.person, sampler.camera, 768)
    for part, block in zip(torch.from_numpy(rows).split(4096), embeddings.split(4096), strict=True):
        centroids.add(part, block.copy_(torch.rand(block.shape)).float())
    tracks = moved_centroids(centroids.people, embeddings, torch.from_numpy(labels), settings.centroid_keep)
    people = np.arange(sampler.people)
    relabelled(embeddings, labels, tracks, people // TRACKS_IN_A_VIDEO, settings)
    plan_partners(tracks[rng.choice(people, (STEPS, 32))], tracks, people, settings, rng)


def _made_up_hashes(path: str) -> tuple[int, ...]:
    return tuple(np.frombuffer(hashlib.shake_128(path.encode()).digest(8 * len(HASHES)), np.uint64))


def _blank(paths: Sequence[str]) -> np.ndarray:
    return np.zeros((len(paths), 16, 16, 3), dtype=np.uint8)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="try the script; its figures mean nothing")
    print(measure(parser.parse_args().tiny).round(2).to_string(na_rep=""))
