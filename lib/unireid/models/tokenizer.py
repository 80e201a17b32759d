"""Captions as rows of ids: start, words, end, then PAD."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
import transformers

from unireid.data.augment import PAD, Vocabulary
from unireid.limits import require_caption
from unireid.models.specs import TextSpec

CLIP_MASK = 49405  # RDE borrows the last word of the vocabulary, "jekyll"


class Tokenizer:
    def __init__(self, spec: TextSpec, saved: Path | None = None) -> None:
        self.context = spec.context
        self.hub: Any = None
        self._encode: Callable[[str], list[int]]
        if spec.library == "open_clip":
            clip = _clip_tokenizer()
            self._encode, self.special = clip.encode, set(clip.all_special_ids)
            self.start, self.end = clip.sot_token_id, clip.eot_token_id
            self.vocabulary = Vocabulary(CLIP_MASK, np.arange(1, CLIP_MASK))
        else:
            hub = self.hub = transformers.AutoTokenizer.from_pretrained(
                saved or spec.name, trust_remote_code=False
            )
            self._encode = partial(hub.encode, add_special_tokens=False, verbose=False)
            self.special = set(hub.all_special_ids) - {hub.unk_token_id}
            self.start, self.end = hub.cls_token_id, hub.sep_token_id
            self.vocabulary = Vocabulary(
                hub.mask_token_id, np.setdiff1d(range(len(hub)), hub.all_special_ids)
            )

    def words(self, text: str) -> list[int]:
        """A caption that spells out a special token must not end itself early."""
        return [word for word in self._encode(require_caption(text)) if word not in self.special]

    def spelt(self, text: str) -> list[str]:
        """Each of `words` as text. A letter that takes several tokens stands at the last of them."""
        pieces, pending = [], []
        for word in self.words(text):
            pending.append(word)
            piece = (self.hub or _clip_tokenizer()).decode(pending).strip()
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


@cache
def _clip_tokenizer() -> Any:
    return open_clip.SimpleTokenizer()
