"""A model as ONNX graphs, with all that a program without unireid needs to feed them."""

import copy
import json
import logging
import re
import shutil
import warnings
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tokenizers
import torch
from torch import Tensor, nn

from unireid.data.augment import PAD
from unireid.data.images import BACKGROUND
from unireid.models.model import ReidModel, fuse
from unireid.models.storage import load
from unireid.models.tokenizer import Tokenizer, WordTokenizer, clip_tokenizer, finding, portable_clip
from unireid.utils.errors import require
from unireid.utils.files import atomic_write, require_folder, require_new, stamped

TOLERANCE = 1e-4
CAPTIONS = [  # with what tokenizers are most likely to disagree on
    "",
    "He wears blue trousers, and carries a black bag and a red umbrella. " * 40,
    "A WOMAN\u2019S \u201cscarlet\u201d hat\uff0c 2 bags &amp; a t-shirt!",
    "a [SEP] coat </s> <end_of_text>",
]


class ImageGraph(nn.Module):
    def __init__(self, model: ReidModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> list:
        heads = self.model.heads_by_task(pixels.permute(0, 3, 1, 2).float(), self.model.tasks)
        return [fuse(each) for each in heads]


class TextGraph(ImageGraph):
    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:  # type: ignore[override]
        if self.model.text_tower.spec.library == "unireid":
            input_ids = input_ids % WordTokenizer.SIZE
        return fuse(self.model.text_heads(input_ids.masked_fill(attention_mask == 0, PAD)))


def export(model: str | Path, out: str | Path) -> float:
    """Fills the new folder `out`. Returns how far ONNX Runtime's embeddings of some samples are from ours."""
    absent = [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]
    require(not absent, f"Exporting needs the extra `export`. Add it with: pip install {' '.join(absent)}")
    out = Path(out).expanduser().resolve()
    require_new(out)
    loaded = load(model, "cpu", "fp32").requires_grad_(False)
    require_folder(out.parent)
    with TemporaryDirectory() as scratch:  # ONNX's libraries cannot take every path.
        folder = Path(scratch)
        recipe = {"about": "Outputs have rows of length 1. Compare those of one name by dot product."}
        errors = _write_image(loaded, folder, recipe)
        if loaded.text:
            errors += _write_text(loaded, folder, recipe)
        error = float(np.max(errors))
        require(error <= TOLERANCE, f"The export is {error:.1e} off, past {TOLERANCE}. Nothing was written.")
        (folder / "preprocessing.json").write_text(json.dumps(stamped("export", recipe), indent=1))
        with atomic_write(out) as draft:
            draft.mkdir()
            for file in folder.iterdir():
                shutil.copyfile(file, draft / file.name)
            require_new(out)  # Files may have appeared meanwhile.
    return error


def _write_image(model: ReidModel, folder: Path, recipe: dict) -> list:
    height, width = model.spec.image.size
    recipe["image"] = {
        "file": "image.onnx",
        "height": height,
        "width": width,
        "steps": f"Turn it as its EXIF tag says, put {BACKGROUND} behind what is transparent, convert it to "
        "RGB, and resize the whole of it with Pillow's bilinear filter. The graph does the normalising.",
        "inputs": {"pixels": {"dtype": "uint8", "shape": ["batch", height, width, 3]}},
        "outputs": model.tasks,
    }
    pixels = np.random.default_rng(0).integers(256, size=(3, height, width, 3), dtype="uint8")
    expected = model.embed_pixels(pixels, model.tasks)
    return _write(ImageGraph(model), folder / "image.onnx", {"pixels": pixels}, expected)


def _write_text(model: ReidModel, folder: Path, recipe: dict) -> list:
    ours = model.text_tower.tokenizer
    ids = {"dtype": "int64", "shape": ["batch", ours.context]}
    recipe["text"] = {
        "file": "text.onnx",
        "tokenizer": "tokenizer.json",
        "steps": "Encode it with the tokenizer, which also cuts and pads it.",
        "inputs": {"input_ids": ids, "attention_mask": ids},
        "outputs": ["t2i"],
    }
    captions = CAPTIONS
    if isinstance(ours.encoder, WordTokenizer):
        captions = CAPTIONS[:-1]  # It has no special tokens.
        recipe["text"]["limit"] = "Rare words, which CLIP spells in pieces, share one id, unlike in unireid."
    tokenizer = _portable(ours)
    tokenizer.save(f"{folder}/tokenizer.json")
    encoded = tokenizer.encode_batch(captions)
    inputs = {
        "input_ids": np.array([each.ids for each in encoded]),
        "attention_mask": np.array([each.attention_mask for each in encoded]),
    }
    with warnings.catch_warnings(action="ignore"):  # that it cannot read a sample
        expected = {"t2i": model.embed_texts(captions)}
    return _write(TextGraph(model), folder / "text.onnx", inputs, expected)


def _write(graph: nn.Module, file: Path, inputs: dict, expected: dict) -> list:
    """Traces the graph on two rows, and returns each output's error on all of them."""
    import onnxruntime
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # They are about torch's own internals.
        program: Any = torch.onnx.export(
            graph.eval(),
            tuple(torch.from_numpy(rows[:2]) for rows in inputs.values()),
            input_names=list(inputs),
            output_names=list(expected),
            dynamic_shapes=[{0: "batch"}] * len(inputs),
            dynamo=True,
            verbose=False,
        )
    ClearMetadataAndDocStringPass()(program.model)  # It holds this machine's paths.
    program.save(file)
    found = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"]).run(None, inputs)
    return [abs(rows - ours).max() for rows, ours in zip(found, expected.values(), strict=True)]


def _portable(ours: Tokenizer) -> tokenizers.Tokenizer:
    """The same tokenizer in Hugging Face's format, which many languages read. It cuts and pads too."""
    if ours.hub:
        fields = json.loads(ours.hub.backend_tokenizer.to_str())
        # A special token that a caption spells out is plain text.
        fields["added_tokens"] = [token for token in fields["added_tokens"] if not token["special"]]
        theirs = tokenizers.Tokenizer.from_str(json.dumps(fields))
    elif isinstance(ours.encoder, WordTokenizer):
        theirs = tokenizers.Tokenizer(tokenizers.models.WordLevel(_word_ids(ours.encoder), "[UNK]"))
        theirs.normalizer = tokenizers.normalizers.Lowercase()
        theirs.pre_tokenizer = finding(WordTokenizer.WORD)
    else:
        theirs = copy.deepcopy(portable_clip())
    ends = [("start", ours.start), ("end", ours.end)]
    theirs.post_processor = tokenizers.processors.TemplateProcessing("start $A end", special_tokens=ends)
    theirs.enable_truncation(ours.context)
    theirs.enable_padding(length=ours.context)
    return theirs


def _word_ids(encoder: WordTokenizer) -> dict:
    """The format has no hash, so common words are listed. Each id is ours, modulo the size."""
    common = re.findall(r"(\w+)</w>", " ".join(clip_tokenizer().encoder))
    words = {*encoder.KNOWN, *common, *map(chr, range(33, 0x2070)), *map(chr, range(0xFF01, 0xFF5F)), "[UNK]"}
    return {word: place * encoder.SIZE + encoder.id(word) for place, word in enumerate(sorted(words))}
