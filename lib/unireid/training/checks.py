"""What is refused before training: an arm that would not run, or would not be what it says."""

import difflib
import math
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import nn

from unireid.models.backbones import require_supported
from unireid.models.hub import fetching
from unireid.models.model import ReidModel
from unireid.models.specs import HeadSpec, ModelSpec
from unireid.models.storage import load, save
from unireid.training.arms import Arm, stages
from unireid.training.joint import Rehearsal
from unireid.training.objective import Objective
from unireid.training.stage1 import Stage1Objective
from unireid.utils.devices import temporarily
from unireid.utils.errors import UserError
from unireid.utils.user_code import Custom, Plain, described, names_in

# What torch and the loop call. Every other method is called by one of these, or never.
CALLED = {*dir(nn.Module), "build", "setup", "parameter_groups", "start_epoch", "load", "gradient_scaler"}
CALLED |= {"backward", "after_step", "saved_model"}
KNOWN = {name for name in dir(Stage1Objective) + dir(Rehearsal) if name[0] != "_"}


def check_arm(arm: Arm) -> None:
    """For a dry run: builds its towers and runs them once. It fetches their settings, but no weights."""
    for stage in stages(arm):
        if not stage.imported:
            text = stage.text if stage.reads_captions else None
            spec = ModelSpec(image=stage.image, text=text, heads=getattr(stage, "heads", HeadSpec()))
            _check_model(spec, stage.image_blocks, stage.text_blocks)


@cache
def _check_model(spec: ModelSpec, *blocks: Any) -> None:
    for side, tower in ("image", spec.image), ("text", spec.text):
        if tower and tower.library != "unireid":  # Our own weights are at hand.
            with fetching(tower):
                require_supported(tower)
            spec = spec.but(**{side: {"pretrained": False}})
    try:
        with torch.random.fork_rng(devices=[]):
            model = ReidModel(spec)
        model.train_last(*blocks)
        _samples(model)
    except (RuntimeError, AssertionError, TypeError, IndexError) as error:
        raise UserError(f"The model on {spec.image.name} does not run with these settings: {error}") from None


def custom(kind: Any, **settings: Plain) -> Custom:
    """For an arm's `objective`: a subclass of its stage's objective, and the keywords of its `setup`.

    An override that nothing calls is refused: it would train the usual loss under another name.
    """
    result = described(kind, settings)
    for name in sorted(set(dir(kind)) - _reached(kind)):
        method = getattr(kind, name)
        is_own = callable(method) and not getattr(method, "__module__", "").startswith("unireid.")
        # A helper of another name may be for the user's own use, and does no harm.
        like = difflib.get_close_matches(name, KNOWN, 1, cutoff=0.85)
        if is_own and like:
            cure = "Call it from your own `forward`." if name in like else f"Did you mean `{like[0]}`?"
            raise UserError(f"{kind.__name__} defines `{name}`, which this objective never calls. {cure}")
    return result


def require_saved_whole(objective: Objective) -> None:
    """Saves the model and opens it again, to see that it embeds alike."""
    model = objective.model
    towers = {model.image, getattr(objective, "online", model.image)}
    kept = set(nn.ModuleList([model, *towers]).parameters())
    # An adapter starts with no effect. Set to NaN, it shows if it is used and not saved.
    spoilt = [
        (weight, "data", weight.data * math.nan) for weight in objective.parameters() if weight not in kept
    ]
    for tower in towers:
        with TemporaryDirectory() as folder, temporarily([*spoilt, (model, "image", tower)]):
            save(objective.saved_model(), Path(folder))
            with suppress(UserError):  # It does not even open.
                saved = _samples(load(folder, model.device))
                if np.allclose(_samples(model), saved, atol=1e-4):
                    continue
        raise UserError(
            f"{type(objective).__name__} adds something to the model that a saved one cannot hold, such as "
            "an adapter, a parametrization or a hook. Fold it into the weights in `merge_adapters`."
        )


def _samples(model: ReidModel) -> np.ndarray:
    image = np.random.default_rng(0).integers(256, size=(*model.spec.image.size, 3), dtype="uint8")
    with temporarily([(model, "precision", "fp32")]):
        rows = list(model.embed_pixels([image], model.tasks).values())
        if model.text:
            rows.append(model.embed_texts("a " * model.text.spec.context))
    return np.hstack(rows)


def _reached(kind: type) -> set[str]:
    """Every name in the code that training can reach."""
    reached = set(CALLED)
    pending = list(CALLED)
    for name in pending:
        for base in kind.__mro__:
            if name in vars(base) and base not in nn.Module.__mro__:
                names = names_in(vars(base)[name], kind)
                pending += names - reached
                reached |= names
                if name not in names:  # It does not go on to `super()`.
                    break
    return reached
