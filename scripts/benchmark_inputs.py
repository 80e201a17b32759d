"""Reading a user's inputs: at their usual size, at ten times that, and past their limit."""

import argparse
import json
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
from PIL import Image

from unireid.data.images import read_image
from unireid.data.readers import read_dataset
from unireid.models.specs import TextSpec
from unireid.models.tokenizer import Tokenizer
from unireid.speed import in_fresh_process
from unireid.study.profiles import load_profile
from unireid.utils.errors import CAPTION_LETTERS, MEBIBYTES, UserError

CAPTION = "A woman with long brown hair wears a red coat over blue trousers, and carries a black handbag. "
# The usual amounts: a side in pixels, sentences, settings, and the captions and pictures of CUHK-PEDES.
USUAL = {"picture": 384, "caption": 2, "profile": 100, "CSV": 80_000, "annotation file": 40_000}
PAST = {"picture": 8001, "caption": 1000 * CAPTION_LETTERS // len(CAPTION), "profile": 6000}


def measure(tiny: bool) -> pd.DataFrame:
    rows = {}
    for kind, usual in USUAL.items():
        usual = min(usual, 10) if tiny else usual
        for size, amount in (("usual", usual), ("ten times", 10 * usual), ("refused", PAST.get(kind))):
            with tempfile.TemporaryDirectory() as folder:
                file = _written(kind, amount, Path(folder))
                rows[kind, size] = _read(kind, file) if tiny else in_fresh_process(_read, kind, file)
    return pd.DataFrame(rows).T


def _written(kind: str, amount: int | None, folder: Path) -> Path:
    file, rows = folder / "input", range(amount or 0)
    if kind == "picture":
        Image.new("RGB", (len(rows), len(rows)), "teal").save(file, "jpeg")
    elif kind == "caption":
        file.write_text(CAPTION * len(rows), encoding="utf-8")
    elif kind == "profile":
        file.write_text(json.dumps({"extends": "laptop", "data": {"at_most": {f"s{n}": 1 for n in rows}}}))
    elif kind == "CSV":
        lines = (f'{row // 2}.jpg,{row // 6},"{CAPTION}"\n' for row in rows)
        file.write_text("".join(["path,identity,caption\n", *lines]), encoding="utf-8")
    else:
        (file := folder / "CUHK-PEDES" / "reid_raw.json").parent.mkdir()
        file.write_text(
            json.dumps([{"id": n // 3, "file_path": f"{n}.jpg", "captions": [CAPTION] * 2} for n in rows])
        )
    if amount is None:
        with file.open("ab") as sparse:
            sparse.truncate((MEBIBYTES[kind] + 1) * 2**20)
    return file


def _read(kind: str, file: Path) -> dict[str, float]:
    tokenizer = Tokenizer(TextSpec(library="open_clip", name="ViT-B-16"))
    readers = {
        "picture": lambda: read_image(file, (384, 128)),
        "caption": lambda: tokenizer([file.read_text(encoding="utf-8")]),
        "profile": lambda: load_profile(file),
        "CSV": lambda: read_dataset(file),
        "annotation file": lambda: read_dataset(file.parent),
    }
    began, is_read = time.perf_counter(), False
    with suppress(UserError):
        is_read = readers[kind]() is not None
    return {"read": is_read, "milliseconds": 1000 * (time.perf_counter() - began)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="try the script; its figures mean nothing")
    print(measure(parser.parse_args().tiny).round(2).to_string(na_rep=""))
