"""A model as ONNX graphs, with all that a program without unireid needs to feed them."""

import json
import logging
import shutil
import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from torch import Tensor, nn

from unireid.data.augment import PAD
from unireid.data.images import BACKGROUND
from unireid.models.model import ReidModel, fuse
from unireid.models.storage import load
from unireid.models.tokenizer import Tokenizer, WordTokenizer
from unireid.utils.errors import UserError
from unireid.utils.files import atomic_write, require_folder, require_new, stamped

TOLERANCE = 1e-4
CAPTIONS = [
    "A woman in a red coat.",
    "man",
    "He wears blue trousers, and carries a black bag and a red umbrella.",
]


class ImageGraph(nn.Module):
    def __init__(self, model: ReidModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        heads = self.model.heads_by_task(pixels.permute(0, 3, 1, 2).float(), self.model.tasks)
        return tuple(fuse(each) for each in heads)


class TextGraph(ImageGraph):
    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return (fuse(self.model.text_heads(input_ids.masked_fill(attention_mask == 0, PAD))),)


def export(model: str | Path, out: str | Path) -> float:
    """Fills the new folder `out`. Returns how far ONNX Runtime's embeddings of some samples are from ours."""
    if absent := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise UserError(f"Exporting needs the extra `export`. Add it with: pip install {' '.join(absent)}")
    require_new(out := Path(out).expanduser().resolve())
    loaded = load(model, "cpu").requires_grad_(False)
    require_folder(out.parent)
    with tempfile.TemporaryDirectory() as scratch:  # ONNX's libraries cannot take every path.
        folder = Path(scratch)
        pixels = np.random.default_rng(0).integers(256, size=(3, *loaded.spec.image.size, 3), dtype=np.uint8)
        expected = loaded.embed_pixels(pixels, loaded.tasks)
        errors = _write(ImageGraph(loaded), folder / "image.onnx", {"pixels": pixels}, expected)
        if loaded.text:
            (tokenizer := _portable(loaded.text.tokenizer)).save(str(folder / "tokenizer.json"))
            encoded = tokenizer.encode_batch(CAPTIONS)
            inputs = {"input_ids": np.array([each.ids for each in encoded])}
            inputs["attention_mask"] = np.array([each.attention_mask for each in encoded])
            errors += _write(
                TextGraph(loaded), folder / "text.onnx", inputs, {"t2i": loaded.embed_texts(CAPTIONS)}
            )
        if not np.max(errors) <= TOLERANCE:
            raise UserError(
                f"The exported model is {np.max(errors):.1e} off, past {TOLERANCE}. Nothing was written."
            )
        (folder / "preprocessing.json").write_text(json.dumps(stamped("export", _recipe(loaded)), indent=1))
        with atomic_write(out) as draft:
            draft.mkdir()
            for file in folder.iterdir():
                shutil.copyfile(file, draft / file.name)
            require_new(out)  # Files may have appeared meanwhile.
    return float(np.max(errors))


def _write(
    graph: nn.Module, file: Path, inputs: dict[str, np.ndarray], expected: dict[Any, np.ndarray]
) -> list[float]:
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
    return [np.abs(rows - ours).max() for rows, ours in zip(found, expected.values(), strict=True)]


def _portable(ours: Tokenizer) -> tokenizers.Tokenizer:
    """The same tokenizer in Hugging Face's format, which many languages read. It cuts and pads too."""
    if ours.hub:
        theirs = tokenizers.Tokenizer.from_str(ours.hub.backend_tokenizer.to_str())
    elif isinstance(ours.encoder, WordTokenizer):
        known = WordTokenizer.KNOWN | {"[UNK]": WordTokenizer.SIZE - 1}
        theirs = tokenizers.Tokenizer(tokenizers.models.WordLevel(known, "[UNK]"))
        theirs.normalizer = tokenizers.normalizers.Lowercase()
        theirs.pre_tokenizer = tokenizers.pre_tokenizers.Split(
            tokenizers.Regex(WordTokenizer.WORD), "removed", invert=True
        )
    else:
        from transformers import CLIPTokenizer

        start, end = (ours.encoder.decoder[each] for each in (ours.start, ours.end))
        special = {"bos_token": start, "eos_token": end, "unk_token": end, "pad_token": end}
        theirs = CLIPTokenizer(
            ours.encoder.encoder, list(ours.encoder.bpe_ranks), **special
        ).backend_tokenizer
    ends = [("start", ours.start), ("end", ours.end)]
    theirs.post_processor = tokenizers.processors.TemplateProcessing("start $A end", special_tokens=ends)
    theirs.enable_truncation(ours.context)
    theirs.enable_padding(length=ours.context)
    return theirs


def _recipe(model: ReidModel) -> dict[str, Any]:
    height, width = model.spec.image.size
    recipe: dict[str, Any] = {
        "about": "Outputs have rows of length 1. Compare those of one name by dot product."
    }
    recipe["image"] = {
        "file": "image.onnx",
        "height": height,
        "width": width,
        "steps": f"Turn it as its EXIF tag says, put {BACKGROUND} behind what is transparent, convert it to "
        "RGB, and resize the whole of it with Pillow's bilinear filter. The graph does the normalising.",
        "inputs": {"pixels": {"dtype": "uint8", "shape": ["batch", height, width, 3]}},
        "outputs": model.tasks,
    }
    if model.text:
        ids = {"dtype": "int64", "shape": ["batch", model.text.tokenizer.context]}
        recipe["text"] = {
            "file": "text.onnx",
            "tokenizer": "tokenizer.json",
            "steps": "Encode it with the tokenizer, which also cuts and pads it.",
            "inputs": {"input_ids": ids, "attention_mask": ids},
            "outputs": ["t2i"],
        }
        if isinstance(model.text.tokenizer.encoder, WordTokenizer):
            recipe["text"]["limit"] = "Words that the simulator never uses share one id, unlike in unireid."
    return recipe
