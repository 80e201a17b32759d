"""Captions as rows of ids: start, words, end, then PAD."""

import re
import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unireid.data.augment import PAD, Vocabulary
from unireid.models.specs import TextSpec
from unireid.utils.errors import require_caption

CLIP_MASK = 49405  # RDE borrows the last word of the vocabulary, "jekyll"
# Those of the simulated captions. Saved models depend on their order.
WORDS = """
    . , a and backpack bag black blond blue brown by carries carrying coat dressed gray green grey guy hair
    handbag has he in is jacket jumper lady long long-sleeved man open over overcoat pants person pink purple
    red rucksack she shirt shoes short short-sleeved shorts shoulder skirt sneakers sweater t-shirt tee the
    this top trousers umbrella walks wearing wears white with woman worn yellow
"""


class Tokenizer:
    def __init__(self, spec: TextSpec, saved: Path | None = None) -> None:
        self.context = spec.context
        self.hub: Any = None
        self.encoder: Any
        if spec.library == "unireid":
            self.encoder, self.special = WordTokenizer(), set()
            self.start, self.end, mask = range(3)
            self.vocabulary = Vocabulary(mask, np.array(list(WordTokenizer.KNOWN.values())))
        elif spec.library == "open_clip":
            clip = self.encoder = _clip_tokenizer()
            self.special = set(clip.all_special_ids)
            self.start, self.end = clip.sot_token_id, clip.eot_token_id
            self.vocabulary = Vocabulary(CLIP_MASK, np.arange(1, CLIP_MASK))
        else:
            from transformers import AutoTokenizer

            hub = AutoTokenizer.from_pretrained(saved or spec.name, trust_remote_code=False)
            self.hub = self.encoder = hub
            self.special = set(hub.all_special_ids) - {hub.unk_token_id}
            self.start, self.end = hub.cls_token_id, hub.sep_token_id
            self.vocabulary = Vocabulary(
                hub.mask_token_id, np.setdiff1d(range(len(hub)), hub.all_special_ids)
            )

    def words(self, text: str) -> list[int]:
        """A caption that spells out a special token must not end itself early."""
        options = {"add_special_tokens": False, "verbose": False} if self.hub else {}
        found = self.encoder.encode(require_caption(text), **options)
        return [word for word in found if word not in self.special]

    def spelt(self, text: str) -> list[str]:
        """Each of `words` as text. A letter that takes several tokens stands at the last of them."""
        if isinstance(self.encoder, WordTokenizer):
            return self.encoder.split(text)
        pieces, pending = [], []
        for word in self.words(text):
            pending.append(word)
            piece = self.encoder.decode(pending).strip()
            is_whole = not piece.endswith("\N{REPLACEMENT CHARACTER}")
            pieces.append(piece * is_whole)
            pending = [] if is_whole else pending
        return pieces

    def __call__(self, texts: Sequence[str]) -> torch.Tensor:
        return torch.from_numpy(self.ids(texts))

    def ids(self, texts: Sequence[str]) -> np.ndarray:
        rows = np.full((len(texts), self.context), PAD, dtype=np.int32)
        for row, text in zip(rows, texts, strict=True):
            ids = [self.start, *self.words(text)[: self.context - 2], self.end]
            row[: len(ids)] = ids
        return rows

    def share_cut(self, texts: Sequence[str]) -> float:
        """The share of these captions that lose words to the context length."""
        return sum(len(self.words(text)) > self.context - 2 for text in texts) / max(len(texts), 1)


class WordTokenizer:
    """For the small text tower. Unknown words share the spare ids by a hash, so they can still be learnt."""

    KNOWN = {word: number for number, word in enumerate(WORDS.split(), 3)}  # after start, end and mask
    SIZE, SPARE = 256, 256 - 3 - len(KNOWN)

    def split(self, text: str) -> list[str]:
        return re.findall(r"\w+(?:-\w+)*|\S", text.lower())

    def encode(self, text: str) -> list[int]:
        return [
            self.KNOWN.get(word) or self.SIZE - 1 - zlib.crc32(ascii(word).encode()) % self.SPARE
            for word in self.split(text)
        ]


@cache
def _clip_tokenizer() -> Any:
    from open_clip import SimpleTokenizer

    return SimpleTokenizer()
