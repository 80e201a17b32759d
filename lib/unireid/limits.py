"""How large an input may be. Each limit is far above real use, and is checked before the work is done."""

from pathlib import Path
from typing import Any

import yaml

from unireid.errors import UserError

PICTURE_PIXELS = 64_000_000
CAPTION_LETTERS = 10_000
SETTINGS_DEPTH, SETTINGS_VALUES = 16, 10_000  # with every YAML alias written out
MEBIBYTES = {"picture": 256, "profile": 1, "CSV": 1024, "annotation file": 8192, "stored file": 1024}


def require_size(file: Path, kind: str) -> None:
    if (size := file.stat().st_size) > MEBIBYTES[kind] * 2**20:
        raise UserError(
            f"{file} has {size / 2**20:,.1f} MiB, past the limit of {MEBIBYTES[kind]:,} for any {kind}."
        )


def require_caption(text: str) -> str:
    if len(text) > CAPTION_LETTERS:
        raise UserError(f"Shorten a caption of {len(text):,} characters: the limit is {CAPTION_LETTERS:,}")
    return text


def parse_settings(text: str | bytes, source: str) -> Any:
    """YAML as plain values. Its events are counted first, since a few aliases can stand for billions."""
    try:
        _count(text, source)
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(f"{source} is not valid YAML: {error}") from None


def _count(text: str | bytes, source: str) -> None:
    values, opened, named = 0, list[tuple[str, int]](), dict[str, int]()
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((str(event.anchor), values))
            named[str(event.anchor)] = SETTINGS_VALUES  # Inside itself, an alias never ends.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            named[anchor] = values - before
        values += named.get(str(event.anchor), 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > SETTINGS_DEPTH or values > SETTINGS_VALUES:
            raise UserError(
                f"{source} is past the limit of {SETTINGS_DEPTH} levels and {SETTINGS_VALUES:,} values."
            )
