"""Times each command on a small and a large input, beside its floor: the work that no program could skip.

    python scripts/benchmark_commands.py MARKET_1501_FOLDER [--only index search]

It needs the study that `unireid study` leaves in outputs/demo. Each timing is a new process, with imports.
"""

import argparse
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd

from unireid.models.storage import model_digest
from unireid.search.store import write_index
from unireid.utils.digests import file_digest

# What the statements below can call. `only` reports the time inside some functions, after torch's import.
PRELUDE = """
import atexit, pkgutil, sys, time
from pathlib import Path

def run(line):
    from unireid.cli import main
    assert not main(line.split()) or line.startswith("audit")

def decode(*folders):
    from PIL import Image
    for file in (file for folder in folders for file in Path(folder).rglob("*.jpg")):
        Image.open(file).convert("RGB").resize((24, 48), Image.Resampling.BILINEAR)

def embed(folder):
    import unireid
    unireid.load("siglip").embed_images(sorted(Path(folder).rglob("*.jpg")))

def only(*names):
    began = time.perf_counter()
    import torch
    spent = [time.perf_counter() - began]
    for owner, name in (each.rsplit(".", 1) for each in names):
        def timed(*given, usual=getattr(pkgutil.resolve_name(owner), name), **options):
            began = time.perf_counter()
            result = usual(*given, **options)
            spent.append(time.perf_counter() - began)
            return result
        setattr(pkgutil.resolve_name(owner), name, timed)
    atexit.register(lambda: Path("floor").write_text(str(sum(spent))))
"""
LIBRARIES = "import torch, seaborn, umap"
STEPS = "only('unireid.training.loop.take_step')"
LAYOUT = "only('umap.UMAP.fit_transform', 'unireid.models.model.ReidModel.embed_pixels')"
EXPLORE = "import unireid; unireid.explore({}, interactive=True)"
TRACE = "only('torch.onnx.export')"
SWEEP = "sweep --set stage2.loss.margin="
TESTED = "decode('market/query', 'market/bounding_box_test')"
REPORT = """only()
from unireid.batch.runner import *
workspace = Workspace(Parameters())
write_report(workspace, current_record(workspace))"""


class Case(NamedTuple):
    name: str
    input: str
    statement: str
    floor: str = ""  # another statement; without one, the first calls `only`


CASES = [
    Case("audit", "40 crops", "run('audit few')", "import pandas; decode('few')"),
    Case("audit", "Market-1501", "run('audit market')", "import pandas; decode('market')"),
    Case("evaluate", "40 crops, siglip", "run('evaluate siglip few')", "embed('few')"),
    Case("evaluate", "Market-1501, demo", "run('evaluate demo market')", f"import torch; {TESTED}"),
    Case("index", "40 crops, siglip", "run('index siglip few --out a')", "embed('few')"),
    Case("index", "Market-1501, demo", "run('index demo market --out b')", "import torch; decode('market')"),
    Case("index", "10 more to 10,000, siglip", "run('index siglip many --out grown')", "embed('many/new')"),
    Case("search", "10,000 crops, siglip", "run('search grown --text coat')", "embed('nothing')"),
    Case("search", "Market-1501, demo", "run('search b --text coat')", "import torch"),
    Case("finetune", "40 crops, demo", f"{STEPS}; run('finetune demo few --out c')"),
    Case("finetune", "40 crops, clip, 40 steps", f"{STEPS}; run('finetune clip few --out d --steps 40')"),
    Case("export", "demo", f"{TRACE}; run('export demo --out e')"),
    Case("export", "siglip", f"{TRACE}; run('export siglip --out f')"),
    Case("sweep", "2 values", f"{STEPS}; run('{SWEEP}0.11,0.12')"),
    Case("sweep", "6 values", f"{STEPS}; run('{SWEEP}0.13,0.14,0.15,0.16,0.17,0.18')"),
    Case("dry run", "notebook 00", "run('study --dry-run --only 00')", LIBRARIES),
    Case("dry run", "all notebooks", "run('study --dry-run')", LIBRARIES),
    Case("cached study", "notebook 00", "run('study --only 00')", LIBRARIES),
    Case("cached study", "all notebooks", "run('study')", LIBRARIES),
    Case("explorer", "40 crops, siglip", f"{LAYOUT}; " + EXPLORE.format("'few'")),
    Case("explorer", "Market-1501, demo", f"{LAYOUT}; " + EXPLORE.format("'market', 'demo'")),
    Case("report", "all notebooks", REPORT),
]


def lay_out(market: Path, folder: Path) -> None:
    (folder / "market").symlink_to(market.resolve())
    shutil.copytree("outputs/demo", folder / "outputs/demo")
    (folder / "demo").symlink_to("outputs/demo/model")
    crops = sorted(market.glob("bounding_box_train/*.jpg"))
    places = {crop: f"few/{crop.name[:4]}" for crop in crops[:200:5]}
    places |= dict.fromkeys(crops[200:10_200], "many") | dict.fromkeys(crops[-10:], "many/new")
    for crop, place in places.items():
        (folder / place).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(crop, folder / place / crop.name)
    # An index of the 10,000. Its vectors are random, which changes no time.
    files = sorted(folder.glob("many/*.jpg"))
    listing = {"model": "siglip", "model_digest": model_digest("siglip"), "folder": str(folder / "many")}
    listing |= {
        "files": [file.name for file in files],
        "digests": list(map(file_digest, files)),
        "skipped": [],
    }
    rows = np.random.default_rng(0).standard_normal((len(files), 768), "float32") / 768**0.5
    (folder / "grown").mkdir()
    write_index(folder / "grown", listing, {"i2i": rows, "t2i": rows})
    seconds("run('study --dry-run')", folder)  # The study's images are copies, and so are checked once more.


def seconds(statement: str, folder: Path) -> float:
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + statement], cwd=folder, capture_output=True, text=True
    )
    assert not done.returncode, done.stderr[-2000:]
    return time.perf_counter() - began


def measure(case: Case, folder: Path) -> dict:
    taken = seconds(case.statement, folder)
    floor = seconds(case.floor, folder) if case.floor else float((folder / "floor").read_text())
    print(f"{case.name}, {case.input}: {taken:.1f} s against {floor:.1f}", file=sys.stderr)
    return {"command": case.name, "input": case.input, "s": taken, "floor, s": floor, "ratio": taken / floor}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("market", type=Path)
    parser.add_argument("--only", nargs="+", default=[case.name for case in CASES])
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        lay_out(options.market, Path(scratch))
        rows = [measure(case, Path(scratch)) for case in CASES if case.name in options.only]
    print(pd.DataFrame(rows).round(1).to_string(index=False))
