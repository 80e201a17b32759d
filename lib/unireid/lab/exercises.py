"""The checks of notebook 08's exercises. Each tries the reader's answer, and gives a hint if it fails."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unireid.lab.toy import Toy
from unireid.utils.errors import UserError


def check(number: int, answer: Any) -> bool:
    """Prints how it went. An exercise whose answer is still `None`, or returns it, is left for later."""
    if number not in CHECKS:
        raise UserError(f"There is no exercise {number}. Choose from: {', '.join(map(str, CHECKS))}.")
    try:
        hint = CHECKS[number](_tried(answer) if callable(answer) else _given(answer))
    except _Open:
        print(f"Exercise {number} is still open.")
        return False
    print(f"Exercise {number}: not yet. {hint}" if hint else f"Exercise {number}: right.")
    return not hint


class _Open(Exception):
    pass


def _given(answer: Any) -> Any:
    if answer is None:
        raise _Open
    return answer


def _tried(function: Callable[..., Any]) -> Callable[..., Tensor]:
    return lambda *arguments: torch.as_tensor(_given(function(*arguments)), dtype=torch.float)


def _random(*shape: int) -> Tensor:
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def _cosine(cosine: Any) -> str:
    for a, b in _random(5, 2, 9):
        if (found := cosine(a, b)).ndim:
            return "A cosine is one number."
        if not torch.isclose(found, torch.cosine_similarity(a, b, dim=0), atol=1e-4):
            return "Divide the dot product by both lengths."
    return ""


def _peace(toy: Any) -> str:
    if not isinstance(toy, Toy) or toy.frozen or not (toy.identity_weight and toy.caption_weight):
        return "Give a Toy whose pictures are free to move, and in which both losses have some weight."
    toy.reset()
    lowest = min(toy.train(10).readings()["cosine of the pulls"] for _ in range(15))
    return "" if lowest > 0 else f"The cosine falls to {lowest:.2f}. What do the two losses disagree about?"


def _bargain(weight: Any) -> str:
    start, end = Toy().readings(), Toy(identity_weight=weight).train().readings()
    if end["identity loss"] > start["identity loss"]:
        return f"The identity loss rose from {start['identity loss']:.2f} to {end['identity loss']:.2f}."
    frozen = Toy(frozen=True).train().readings()["caption loss"]
    if end["caption loss"] > frozen - 0.2:
        return f"The caption loss is {end['caption loss']:.2f}, and freezing already gives {frozen:.2f}."
    return ""


def _chance(spread: Any) -> str:
    for dimensions in (9, 400):
        a, b = _random(2, 2000, dimensions)
        drawn = torch.cosine_similarity(a, b).std()
        if not torch.isclose(spread(dimensions), drawn, rtol=0.1):
            return f"In {dimensions} dimensions, random pairs gave {drawn:.3f}. Look for a power."
    return ""


def _projection(project: Any) -> str:
    for own, other in _random(8, 2, 5):
        if (found := project(own, other)).shape != own.shape:
            return "Return a vector like `own`."
        if own @ other >= 0 and not torch.allclose(found, own):
            return "A gradient that does not oppose the other stays as it is."
        removed = torch.cosine_similarity(found - own, other, dim=0)
        if own @ other < 0 and not (abs(found @ other) < 1e-4 and removed > 0.999):
            return "Take away only the part along `other`, so that a right angle is left."
    return ""


CHECKS = {1: _cosine, 2: _peace, 3: _bargain, 4: _chance, 5: _projection}
