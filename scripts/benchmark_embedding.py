"""Times `siglip` and `clip` beside ONNX Runtime and OpenVINO, which run what `unireid export` writes.

    python scripts/benchmark_embedding.py IMAGE_DIR [--device cuda]

A peer that is not installed is left out. All take turns, and the best round counts. Decoding is not timed.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from tokenizers import Tokenizer

import unireid
from unireid.data.images import read_image
from unireid.export import export
from unireid.utils.devices import best_seconds, pick_device

PEER_BATCH = 8
SENTENCE = "a woman with long dark hair wears a red coat over blue jeans and carries a black bag"


def captions(count: int) -> list[str]:
    """As long as those of CUHK-PEDES."""
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(SENTENCE.split(), int(length))) for length in rng.lognormal(3.3, 0.35, count)]


def peers(file: Path) -> Iterator[tuple[str, Callable]]:
    """Each one's name, and a function from the graph's inputs to its first output."""
    import onnxruntime

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    yield "ONNX Runtime, fp32", lambda inputs: session.run(None, inputs)[0]
    if find_spec("openvino"):
        import openvino

        for name, hint in ("fp32", "f32"), ("bf16", "bf16"):
            graph = openvino.Core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": hint})
            yield f"OpenVINO, {name}", lambda inputs, graph=graph: graph(inputs)[0]


def in_batches(run: Callable, feed: Callable, items: list) -> np.ndarray:
    return np.vstack([run(feed(items[start:][:PEER_BATCH])) for start in range(0, len(items), PEER_BATCH)])


def ways(name: str, device: str, folder: Path) -> Iterator[tuple[str, str, Callable]]:
    for precision in "fp32", "auto":
        model = unireid.load(name, device, precision)
        yield "images", f"unireid, {precision}", lambda rows, m=model: m.embed_pixels(rows, ["i2i"])["i2i"]
        yield "captions", f"unireid, {precision}", model.embed_texts
    if device != "cpu" or not find_spec("onnxruntime"):
        return
    export(name, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def ids(texts: list[str]) -> dict:
        encoded = tokenizer.encode_batch(texts)
        masks = [each.attention_mask for each in encoded]
        return {"input_ids": np.array([each.ids for each in encoded]), "attention_mask": np.array(masks)}

    for peer, run in peers(folder / "image.onnx"):
        yield "images", peer, partial(in_batches, run, lambda rows: {"pixels": np.stack(rows)})
    for peer, run in peers(folder / "text.onnx"):
        yield "captions", peer, partial(in_batches, run, ids)


def measure(name: str, images: list, device: str, rounds: int) -> pd.DataFrame:
    inputs = {"images": images, "captions": captions(len(images))}
    with TemporaryDirectory() as scratch:
        found = list(ways(name, device, Path(scratch, "onnx")))
    rows = {}
    exact = {}
    works = {}
    for kind, way, embed in found:
        embeddings = embed(inputs[kind])
        cosines = (embeddings * exact.setdefault(kind, embeddings)).sum(axis=1)
        rows[way, f"{kind}: least cosine"] = cosines.min()
        works[way, f"{kind} a second"] = partial(embed, inputs[kind])
        works[way, f"{kind}: ms for one"] = partial(embed, inputs[kind][:1])
    for key, seconds in best_seconds(works, rounds, pick_device(device)).items():
        rows[key] = 1000 * seconds if "ms" in key[1] else len(images) / seconds
    return pd.Series(rows).unstack()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of JPEG crops")
    parser.add_argument("--models", nargs="+", default=["siglip", "clip"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--count", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    files = sorted(options.folder.rglob("*.jpg"))[: options.count]
    for model in options.models:
        size = unireid.load(model, "cpu").spec.image.size
        crops = [read_image(file, size) for file in files]
        print(model, measure(model, crops, options.device, options.rounds).round(4).to_string(), sep="\n")
