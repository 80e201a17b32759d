"""Captions as rows of ids: start, words, end, then PAD."""

import json
import re
import warnings
import zlib
from collections.abc import Sequence
from functools import cache
from html.entities import name2codepoint
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from tokenizers import normalizers, pre_tokenizers

from unireid.data.augment import PAD, Vocabulary
from unireid.models.hub import pinned
from unireid.models.specs import TextSpec
from unireid.models.trunks import hub_config, is_siglip
from unireid.utils.errors import UserError, require, require_caption

NOT_LATIN = re.compile(r"[^\0-\u036f\u1e00-\u206f]")
PLAIN = re.compile("[ -%'-;=-~]*")  # ASCII without & or <
CLIP_MASK = 49405  # RDE borrows the last word of the vocabulary, "jekyll"
# Those of the simulated captions. Saved models depend on their order.
WORDS = """
    . , a and backpack bag black blond blue brown by carries carrying coat dressed gray green grey guy hair
    handbag has he in is jacket jumper lady long long-sleeved man open over overcoat pants person pink purple
    red rucksack she shirt shoes short short-sleeved shorts shoulder skirt sneakers sweater t-shirt tee the
    this top trousers umbrella walks wearing wears white with woman worn yellow
"""


class Tokenizer:
    hub: Any = None  # a tokenizer of Hugging Face's
    encoder: Any

    def __init__(self, spec: TextSpec, saved: Path | None = None) -> None:
        self.context = spec.context
        if spec.library == "unireid":
            self.encoder = WordTokenizer()
            self.start, self.end, mask = range(3)
            ordinary: Any = list(WordTokenizer.KNOWN.values())
        elif spec.library == "open_clip":
            self.encoder = clip = clip_tokenizer()
            self.start, self.end = clip.all_special_ids
            mask = CLIP_MASK
            ordinary = range(1, mask)
        else:
            config = hub_config(spec, saved)
            siglip = is_siglip(config.model_type)
            self.hub = self.encoder = hub = _hub_tokenizer(spec, saved, siglip)
            self.start = hub.cls_token_id
            self.end = hub.sep_token_id
            mask = hub.mask_token_id
            ordinary = np.setdiff1d(range(len(hub)), hub.all_special_ids)
            if siglip:  # It has no mask and no start, so its tower skips our first id.
                self.start = self.end = hub.eos_token_id
                mask = hub.unk_token_id
                self.context = min(spec.context, config.max_position_embeddings + 1)
        self.vocabulary = Vocabulary(mask, np.array(ordinary))

    def words(self, text: str) -> list[int]:
        """A caption that spells out a special token must not end itself early."""
        text = require_caption(text).encode(errors="backslashreplace").decode()  # bytes that are not UTF-8
        if self.hub:
            return self.hub.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        if isinstance(self.encoder, WordTokenizer) or PLAIN.fullmatch(text):
            return self.encoder.encode(text)
        return portable_clip().encode(text).ids  # It is slower, but an export then reads any text as we do.

    def unknown(self, text: str) -> list[str]:
        """Words that Hugging Face's tokenizers turn into [UNK]. The others lack it, and know English."""
        words = [word for word in re.findall(r"\w+|\S", text) if not word.isascii()]
        if self.hub:
            return [word for word in words if self.hub.unk_token_id in self.words(word)]
        return list(filter(NOT_LATIN.search, words))

    def require_readable(self, texts: Sequence[str]) -> None:
        """All [UNK]s are alike, so a red shirt would get the scores of a blue one."""
        unknown = list(filter(None, map(self.unknown, filterfalse(str.isascii, texts))))
        if not unknown:
            return
        fault = f"The model cannot read {unknown[0][0]!r}: its tokenizer lacks such words"
        if self.hub and sum(any(map(str.isalpha, "".join(words))) for words in unknown) > len(texts) / 2:
            raise UserError(f"{fault}. Write in English, or train a model with a multilingual text tower.")
        warnings.warn(f"{fault}, and {len(unknown):,} of {len(texts):,} texts have some.", stacklevel=2)

    def spelt(self, text: str) -> list[str]:
        """Each of `words` as text. A letter that takes several tokens stands at the last of them."""
        if isinstance(self.encoder, WordTokenizer):
            return self.encoder.split(text)
        pieces = []
        pending = []
        for word in self.words(text):
            pending.append(word)
            piece = self.encoder.decode(pending).strip()
            if piece.endswith("\N{REPLACEMENT CHARACTER}"):
                piece = ""
            else:
                pending.clear()
            pieces.append(piece)
        return pieces

    def __call__(self, texts: Sequence[str]) -> torch.Tensor:
        return torch.from_numpy(self.ids(texts))

    def ids(self, texts: Sequence[str]) -> np.ndarray:
        self.require_readable(texts)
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
    SIZE = 256
    SPARE = SIZE - 3 - len(KNOWN)
    WORD = r"\w+(?:-\w+)*|\S"

    def split(self, text: str) -> list[str]:
        return re.findall(self.WORD, text.lower())

    def encode(self, text: str) -> list[int]:
        return list(map(self.id, self.split(text)))

    def id(self, word: str) -> int:
        return self.KNOWN.get(word) or self.SIZE - 1 - zlib.crc32(ascii(word).encode()) % self.SPARE


def _hub_tokenizer(spec: TextSpec, saved: Path | None, siglip: bool) -> Any:
    import transformers

    if not (saved or siglip):
        return transformers.AutoTokenizer.from_pretrained(
            spec.name, trust_remote_code=False, **pinned(spec, "tokenizer.json")
        )
    if not saved:  # SigLIP's own class needs sentencepiece. Its JSON form lacks three punctuation marks.
        hub = transformers.PreTrainedTokenizerFast.from_pretrained(
            spec.name, **pinned(spec, "tokenizer.json")
        )
        require(
            hub.pad_token_id == hub.eos_token_id,
            f"{spec.name} pads its texts unlike the first SigLIP, whose text tower alone is supported.",
        )
        steps = [
            normalizers.Replace(tokenizers.Regex("[/<>]"), ""),
            hub.backend_tokenizer.normalizer,
        ]
        hub.backend_tokenizer.normalizer = normalizers.Sequence(list(filter(None, steps)))
        return hub
    # We read the files, since the library cannot open a path that is not Unicode.
    backend = tokenizers.Tokenizer.from_buffer((saved / "tokenizer.json").read_bytes())
    config = json.loads((saved / "tokenizer_config.json").read_bytes())
    special = {name: token for name, token in config.items() if name.endswith("_token")}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


@cache
def clip_tokenizer() -> Any:
    from open_clip import SimpleTokenizer

    return SimpleTokenizer()


@cache
def portable_clip() -> tokenizers.Tokenizer:
    """open_clip's tokenizer in a format that can be exported, with its mending of text as replacements.

    Those are the HTML entities and misread UTF-8 of Western text, and every character that is mended alone.
    """
    from open_clip.tokenizer import basic_clean

    western = [*range(32, 0x180), *range(0x2000, 0x2070)]
    entities = [f"&{name};" for name in [*name2codepoint, "apos"]]
    entities += [form % code for code in western for form in ("&#%d;", "&#x%x;")]
    misread = [chr(code).encode().decode("sloppy-windows-1252") for code in western]  # a codec of ftfy's
    single = map(chr, [*range(0x300), *western, 0x3000, *range(0xFB00, 0xFB07), *range(0xFEFF, 0xFFFE)])
    mended = {
        text: basic_clean(f"a{text}b")[1:-1] for text in ["&amp;amp;", "&amp;", *entities, *misread, *single]
    }
    steps = [normalizers.Replace(text, mended[text]) for text in mended if mended[text] != text]
    special = normalizers.Replace(tokenizers.Regex("<(start|end)_of_text>"), " ")
    clip = clip_tokenizer()
    bpe = tokenizers.models.BPE(clip.encoder, list(clip.bpe_ranks), end_of_word_suffix="</w>")
    portable = tokenizers.Tokenizer(bpe)
    portable.normalizer = normalizers.Sequence([*steps, normalizers.NFC(), normalizers.Lowercase(), special])
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    portable.pre_tokenizer = pre_tokenizers.Sequence([finding(clip.pat.pattern), as_bytes])
    return portable


def finding(pattern: str) -> Any:
    return pre_tokenizers.Split(tokenizers.Regex(pattern), "removed", invert=True)
