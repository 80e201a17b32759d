"""Which image size suits each pretrained model? python scripts/input_size.py --data-root DIR

It scores `laptop`'s validation people of CUHK-PEDES. The size with the best mean of both tasks is used.
"""

import argparse

from unireid.metrics import evaluate
from unireid.models.model import ReidModel
from unireid.models.pretrained import PRETRAINED
from unireid.study import Study

SIZES = [(192, 96), (256, 128), (384, 128), (224, 224)]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--data-root", "--out", "--device"):
        parser.add_argument(option, default=argparse.SUPPRESS)
    study = Study("sizes", profile="laptop", **vars(parser.parse_args()))
    (benchmark,) = (each for each in study.data.benchmarks["val"] if each.task == "t2i")
    gallery = benchmark.gallery
    print(f"{gallery['person'].nunique()} people, {len(gallery)} images")
    for name, spec in PRETRAINED.items():
        texts = None
        for size in SIZES:
            model = ReidModel(spec.but(image={"size": size})).to(study.workspace.device)
            texts = model.embed_texts(benchmark.query["caption"]) if texts is None else texts
            rows = model.embed_images(gallery["path"])
            photo = evaluate(rows, rows, *[gallery["identity"]] * 2, *[gallery["viewpoint"]] * 2)
            text = benchmark.evaluate(texts, rows)
            print(f"{name} at {size}: mAP {photo.map:.1f} in I2I and {text.map:.1f} in T2I", flush=True)
