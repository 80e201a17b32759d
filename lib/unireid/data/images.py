"""Images, from files or from memory, as 8-bit RGB."""

import math
import os
import threading
import warnings
from collections.abc import Sequence
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pi_heif import register_heif_opener
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from unireid.utils.errors import PICTURE_PIXELS, UserError, require_size

if TYPE_CHECKING:
    import torch

register_heif_opener()

FilePath = str | os.PathLike
ImageSource = FilePath | BytesIO | Image.Image | np.ndarray  # or a tensor; reading needs no torch
Size = tuple[int, int]  # height, width
TINY = 48 * 24  # Up to so many pixels, decoding costs more than a model does, so runs share the work.
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "AVIF", "HEIF")  # Of the others, EPS runs a program.
BACKGROUND = "grey"  # behind what is transparent: neither black nor white clothes vanish against it
FRAME_WIDTH = 320  # An image that is so wide, and wider than it is high, is no crop of one person.
FEW_LEVELS = 20  # of 256; 12 bits that are stored as 16 fill no more
_FILTERING = threading.Lock()  # All threads share the filters of `warnings`.
REASONS: dict[type, str] = {
    UnidentifiedImageError: "it is not in a known format",
    FileNotFoundError: "there is no such file",
    Image.DecompressionBombError: f"it is past the limit of {PICTURE_PIXELS:,} pixels",
}


def is_one_image(thing: object) -> bool:
    """As opposed to a collection of them, which may be an array of paths or a stack of images."""
    if isinstance(thing, np.ndarray) and thing.dtype.kind not in "biuf":
        return False
    return (isinstance(thing, ImageSource) or hasattr(thing, "numpy")) and getattr(thing, "ndim", 0) < 4


def read_image(source: ImageSource, size: Size) -> np.ndarray:
    """The whole image at (height, width): a crop would cut off the head and the feet."""
    if math.prod(size) <= TINY and isinstance(source, FilePath):
        return _remembered(os.fspath(source), size, file_state(source))
    return _decoded(source, size)


def file_state(path: FilePath) -> int:
    """Changes when a file is written or replaced, or a folder gains or loses one. It is 0 if absent."""
    try:
        found = os.stat(path)  # noqa: PTH116, since making a Path takes longer than all the rest
    except (OSError, ValueError):
        return 0
    return hash((found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))


@lru_cache(50_000)
def _remembered(path: str, size: Size, state: int) -> np.ndarray:
    return _decoded(path, size)


def _decoded(source: ImageSource, size: Size) -> np.ndarray:
    try:
        if hasattr(source, "numpy"):
            source = source.numpy(force=True)
        if isinstance(source, np.ndarray):
            image = _from_array(source)
        elif isinstance(source, Image.Image):
            image = _upright(source)
        else:
            image = _from_file(source)
        if image.width >= FRAME_WIDTH and image.width > 1.2 * image.height:
            raise ValueError(
                f"at {image.width} x {image.height} it looks like a whole frame. Nothing here detects "
                "people, so give crops of one person each."
            )
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, BACKGROUND)
            image = Image.alpha_composite(background, image.convert("RGBA"))
        return np.asarray(image.convert("RGB").resize(size[::-1], Image.Resampling.BILINEAR))
    except MemoryError:
        raise
    except Exception as error:  # A damaged file can make a decoder fail in any way.
        name = source if isinstance(source, FilePath) else "that was sent"
        raise UserError(f"Cannot read the image {name}: {REASONS.get(type(error), error)}") from None


def _from_file(file: FilePath | BytesIO) -> Image.Image:
    if not isinstance(file, BytesIO):
        file = Path(file).expanduser()
        require_size(file, "picture")
    ours_is_lower = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
    with _FILTERING, ours_is_lower:
        image = Image.open(file, formats=FORMATS)
    with image:
        if image.info.get("Software") == "unireid":
            raise ValueError("it is a figure that unireid drew, and no crop.")
        return _upright(image)


def _upright(image: Image.Image) -> Image.Image:
    """A copy in 8 bits, turned as its EXIF tag says."""
    if image.width * image.height > PICTURE_PIXELS:
        raise Image.DecompressionBombError
    is_deep = any(";16" in str(tile.args) for tile in getattr(image, "tile", []))
    image.load()  # Some formats are turned as they load.
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    image = image.copy()
    image.info = {key: value for key, value in image.info.items() if key == "transparency"}
    image.getexif()[ExifTags.Base.Orientation] = orientation  # Pillow would trip over any other bad tag.
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to white.
        return _from_array(np.asarray(image))
    # Of 16-bit colour, Pillow keeps the upper 8 bits alone.
    if is_deep and np.ptp(np.asarray(image.convert("RGB"))) < FEW_LEVELS:
        raise ValueError("its 16-bit colours are too alike for 8 bits. Raise its contrast, or make it grey.")
    return image


def _from_array(values: np.ndarray) -> Image.Image:
    """White is 1, 255 or 65535. Where that would lose the detail, as in thermal frames, it is stretched."""
    if values.shape[2:] == (1,):
        values = values[..., 0]
    if values.ndim < 2 or values.shape[2:] not in [(), (2,), (3,), (4,)] or not values.size:
        raise ValueError(f"its shape is {values.shape}, not (height, width) or (height, width, channels).")
    if values.dtype == np.uint8:
        return Image.fromarray(values)
    finite = values[np.isfinite(values)]
    if not finite.size:
        raise ValueError("none of its values is finite.")
    low = float(finite.min())
    high = float(finite.max())
    values = np.nan_to_num(values.astype(float), nan=low, neginf=low, posinf=high)
    white = next((white for white in (1, 255, 65535) if high <= white), high)
    levels = values * 255 / white
    is_lost = (high - low) * 255 / white < FEW_LEVELS and not np.allclose(levels, levels.round(), 0, 1e-4)
    if high > low and (is_lost or low < 0):
        levels = (values - low) * 255 / (high - low)
    return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))


def read_images(paths: Sequence[FilePath], size: Size) -> "torch.Tensor":
    return as_batch(stacked(paths, size))


def as_batch(images: np.ndarray) -> "torch.Tensor":
    """[batch, height, width, 3] as torch's [batch, 3, height, width], channels last in memory."""
    import torch  # slow to import, and an audit needs none

    return torch.from_numpy(images).permute(0, 3, 1, 2)


def stacked(paths: Sequence[FilePath], size: Size) -> np.ndarray:
    return np.stack([read_image(path, size) for path in paths])
