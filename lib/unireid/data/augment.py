"""Random changes to images and captions. All randomness comes from the generator that is passed in."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter
from pydantic import NonNegativeInt

from unireid.data.images import as_batch
from unireid.utils.settings import Settings, Share

PAD = -1  # after a caption's end token; 0 will not do, since it is a word to CLIP
ERASED = (156, 147, 133)  # RDE writes CLIP's channel means into the normalised image, which gives this
ERASE_TRIES = 10


def draw(count: int, rng: np.random.Generator) -> np.ndarray:
    """A row of random numbers for each image. They alone decide how it is augmented."""
    return rng.random((count, 10 + 2 * ERASE_TRIES))


class Augmentation(Settings):
    @property
    def is_off(self) -> bool:
        return not any(dict(self).values())


class ImageAugmentation(Augmentation):
    flip: Share = 0.5
    shift: NonNegativeInt = 10  # pixels of black padding before a random crop
    erase: Share = 0.5
    blur: Share = 0.0
    grey: Share = 0.0
    brightness: Share = 0.0  # the largest relative change

    def __call__(self, images: np.ndarray, draws: np.ndarray) -> torch.Tensor:
        changed = np.zeros_like(images)
        for pixels, row, canvas in zip(images, draws.tolist(), changed, strict=True):
            self._paint(pixels, iter(row), canvas)
        return as_batch(changed)

    def _paint(self, pixels: np.ndarray, draws: Iterator[float], canvas: np.ndarray) -> None:
        height, width = pixels.shape[:2]
        if next(draws) < self.flip:
            pixels = pixels.take(np.arange(width)[::-1], axis=1)
        if next(draws) < self.blur:  # 0.1 to 2 pixels at a height of 256
            blur = ImageFilter.GaussianBlur((0.1 + 1.9 * next(draws)) * height / 256)
            pixels = np.asarray(Image.fromarray(pixels).filter(blur))
        if next(draws) < self.grey:
            pixels = np.asarray(Image.fromarray(pixels).convert("L").convert("RGB"))
        if self.brightness:
            factor = 1 + self.brightness * (2 * next(draws) - 1)
            pixels = np.asarray(ImageEnhance.Brightness(Image.fromarray(pixels)).enhance(factor))
        left, top = (int(next(draws) * (2 * self.shift + 1)) - self.shift for _ in range(2))
        canvas[_span(-top, height), _span(-left, width)] = pixels[_span(top, height), _span(left, width)]
        if next(draws) < self.erase:
            left, top, right, bottom = _random_box(width, height, draws)
            canvas[top:bottom, left:right] = ERASED


def _span(start: int, length: int) -> slice:
    """The part of a side that is still in view when the crop begins at `start`."""
    return slice(max(start, 0), max(length + start, 0))


def _random_box(width: int, height: int, draws: Iterator[float]) -> tuple[int, int, int, int]:
    """2 to 40 % of the image, at an aspect of 0.3 to 3.3; empty if no try fits."""
    for _ in range(ERASE_TRIES):
        area = (0.02 + 0.38 * next(draws)) * width * height
        aspect = 0.3 * 11 ** next(draws)
        across = round(math.sqrt(area / aspect))
        down = round(math.sqrt(area * aspect))
        if across < width and down < height:
            left = int(next(draws) * (width - across + 1))
            top = int(next(draws) * (height - down + 1))
            return left, top, left + across, top + down
    return 0, 0, 0, 0


class Vocabulary(NamedTuple):
    mask: int
    ordinary: np.ndarray  # the ids that may replace a word


class TextAugmentation(Augmentation):
    """The chances for each word; RDE's by default. The start and end tokens are left alone."""

    mask: Share = 0.12
    replace: Share = 0.04
    delete: Share = 0.04

    def __call__(self, ids: np.ndarray, vocabulary: Vocabulary, rng: np.random.Generator) -> torch.Tensor:
        place = np.arange(ids.shape[1])
        is_word = (place > 0) & (place < (ids != PAD).sum(axis=1, keepdims=True) - 1)
        limits = np.cumsum([self.mask, self.replace, self.delete])
        ids = np.select(
            [is_word & below for below in rng.random(ids.shape) < limits[:, None, None]],
            [vocabulary.mask, rng.choice(vocabulary.ordinary, ids.shape), PAD],
            ids,
        )
        padding_last = np.argsort(ids == PAD, stable=True)
        return torch.from_numpy(np.take_along_axis(ids, padding_last, axis=1))
