"""Picture files as uint8 tensors."""

import os
import warnings
from collections.abc import Sequence
from functools import lru_cache, partial
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from unireid.data.loader import Decoded
from unireid.utils.errors import PICTURE_PIXELS, UserError, require_size

ImageSource = str | Path | BytesIO
MEMORY_BUDGET = 2**30  # bytes of decoded pictures that one training set may keep
TINY = 48 * 24  # Up to so many pixels, decoding costs more than a model does, so runs share the work.
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "AVIF")  # Of Pillow's others, EPS runs a program.
REASONS: dict[type, str] = {
    UnidentifiedImageError: "it is not in a known format",
    FileNotFoundError: "there is no such file",
    Image.DecompressionBombError: f"it is past the limit of {PICTURE_PIXELS:,} pixels",
}


def is_one_image(thing: object) -> bool:
    """As opposed to a collection of them."""
    return isinstance(thing, ImageSource)


def read_image(path: ImageSource, size: tuple[int, int]) -> np.ndarray:
    """The whole picture at (height, width): a crop would cut off the head and the feet."""
    try:
        if not isinstance(path, BytesIO):
            require_size(Path(path), "picture")
        with _opened(path) as picture:
            if picture.width * picture.height > PICTURE_PIXELS:
                raise Image.DecompressionBombError
            upright = ImageOps.exif_transpose(picture)
            if upright.mode.startswith("I;16"):  # Pillow would clip 16-bit grey to white.
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return np.asarray(upright.convert("RGB").resize(size[::-1], Image.Resampling.BILINEAR))
    except (OSError, RuntimeError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        reason = REASONS.get(type(error), error)
        name = "that was sent" if isinstance(path, BytesIO) else path
        raise UserError(f"Cannot read the picture {name}: {reason}") from None


def _opened(path: str | Path | BytesIO) -> Image.Image:
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):  # Ours is lower.
        return Image.open(path, formats=FORMATS)


def read_images(paths: Sequence[str | Path], size: tuple[int, int]) -> torch.Tensor:
    return as_batch(_stacked(paths, size))


def as_batch(pictures: np.ndarray) -> torch.Tensor:
    """[batch, height, width, 3] as torch's [batch, 3, height, width], channels last in memory."""
    return torch.from_numpy(pictures).permute(0, 3, 1, 2)


def images_of(paths: pd.Series, size: tuple[int, int]) -> Decoded:
    """A training set's pictures by row."""
    fits = len(paths) * size[0] * size[1] * 3 <= MEMORY_BUDGET
    return Decoded(paths, partial(_stacked, size=size), keep=fits)


def _stacked(paths: Sequence[str | Path], size: tuple[int, int]) -> np.ndarray:
    read = _read_tiny if size[0] * size[1] <= TINY else read_image
    return np.stack([read(path, size) for path in paths])


def _read_tiny(path: str | Path, size: tuple[int, int]) -> np.ndarray:
    try:
        file = os.stat(path)  # noqa: PTH116, since making a Path takes longer than all the rest
    except (OSError, TypeError, ValueError):
        return read_image(path, size)  # which names the fault
    return _decoded(path, size, (file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns))


@lru_cache(50_000)
def _decoded(path: str | Path, size: tuple[int, int], version: tuple[int, ...]) -> np.ndarray:
    return read_image(path, size)
