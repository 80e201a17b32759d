"""The checks of notebook 08's exercises. Each tries the reader's answer, and says what is wrong with it."""

import copy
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
        fault = CHECKS[number](_given(answer))
    except _Open:
        print(f"Exercise {number} is still open.")
        return False
    except Exception as error:  # A reader's code can fail in any way.
        fault = f"Trying your answer raised {type(error).__name__}: {error}"
    print(f"Exercise {number}: not yet. {fault}" if fault else f"Exercise {number}: right.")
    return not fault


class _Open(Exception):
    pass


def _given(answer: Any) -> Any:
    if answer is None:
        raise _Open
    return answer


def _call(answer: Callable[..., Any], *arguments: Any) -> Tensor:
    """On copies, so that an answer may work in place. It may give a tensor, an array, a list or a number."""
    return torch.as_tensor(_given(answer(*copy.deepcopy(arguments))), dtype=torch.float)


def _random(*shape: int) -> Tensor:
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def _cosine(cosine: Any) -> str:
    for a, b in _random(5, 2, 9):
        found, right = _call(cosine, a.clone(), b.clone()), torch.cosine_similarity(a, b, dim=0)
        if found.numel() != 1:
            return f"A cosine is one number, and you gave {found.numel()}. Sum the products."
        if not abs(found - right) < 1e-4:
            slips = {"the dot product": a @ b, "the cosine distance": 1 - right, "the angle": right.acos()}
            slips |= {
                "divided by one length": a @ b / a.norm(),
                "divided by only one length": a @ b / b.norm(),
            }
            slip = "".join(f" That is {name}." for name, value in slips.items() if abs(found - value) < 1e-4)
            return (
                f"You gave {found.item():.3f} for {right:.3f}.{slip} Divide the dot product by both lengths."
            )
    return ""


def _peace(toy: Any) -> str:
    if not isinstance(toy, Toy):
        return f"Give a Toy, not {type(toy).__name__}."
    if toy.frozen or not (toy.identity_weight and toy.caption_weight):
        return "The pictures must be free to move, and both losses must have some weight."
    (toy := copy.copy(toy)).reset()
    lowest = min(toy.train(10).readings()["cosine of the pulls"] for _ in range(15))
    return "" if lowest > 0 else f"The cosine falls to {lowest:.2f}. What do the two losses disagree about?"


def _bargain(weight: Any) -> str:
    start, end = Toy().readings(), Toy(identity_weight=float(weight)).train().readings()
    if end["identity loss"] > start["identity loss"]:
        rise = f"{start['identity loss']:.2f} to {end['identity loss']:.2f}"
        return f"The identity loss rose from {rise}, so the weight is too low."
    frozen = Toy(frozen=True).train().readings()["caption loss"]
    if end["caption loss"] > frozen - 0.2:
        return (
            f"The caption loss is {end['caption loss']:.2f} against {frozen:.2f}, so the weight is too high."
        )
    return ""


def _spread(spread: Any) -> str:
    for dimensions in (9, 400):
        a, b = _random(2, 2000, dimensions)
        found, drawn = _call(spread, dimensions).item(), torch.cosine_similarity(a, b).std().item()
        if not abs(found / drawn - 1) < 0.15:
            hint = "That is the variance." if abs(found / drawn**2 - 1) < 0.2 else "Look for a power."
            return f"In {dimensions} dimensions you gave {found:.3f}, and random pairs {drawn:.3f}. {hint}"
    return ""


def _projection(project: Any) -> str:
    for own, other in _random(8, 2, 5):
        if (found := _call(project, own.clone(), other.clone())).shape != own.shape:
            return f"Return a vector of the shape of `own`, not {tuple(found.shape)}."
        if own @ other >= 0 and not torch.allclose(found, own, atol=1e-4):
            return "You changed a gradient that does not oppose the other. It stays as it is."
        if own @ other < 0 and not abs(found @ other) < 1e-3:
            return f"Its dot product with `other` is {found @ other:.2f}, and should be 0: a right angle."
        if own @ other < 0 and not torch.cosine_similarity(found - own, other, dim=0) > 0.999:
            return "It is at a right angle to `other`, but you took away more than the part along `other`."
    return ""


CHECKS = {1: _cosine, 2: _peace, 3: _bargain, 4: _spread, 5: _projection}
