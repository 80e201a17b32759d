"""The two tasks' gradients on the shared encoder, with controls, and what a step on one does to the other."""

import copy
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import stdtrit
from torch import Tensor

from unireid.data.benchmarks import Benchmark
from unireid.data.images import read_images
from unireid.data.loader import Batch
from unireid.data.sampling import PersonSampler
from unireid.losses.identity import instance
from unireid.models.model import ReidModel
from unireid.training.arms import Stage1, Stage2
from unireid.training.batches import with_captions
from unireid.training.stage1 import Stage1Objective
from unireid.training.stage2 import Stage2Objective
from unireid.utils.devices import send

ALL = "all"
STEP = 0.1  # a trial step, as a share of stage 2's peak rate for the encoder
Gradient = dict[str, Tensor]  # flat, by layer


class Probe:
    """Works on its own copy of the model, in fp32, with the batch statistics that training would use."""

    def __init__(
        self, model: ReidModel, first: Stage1, second: Stage2, photos: pd.DataFrame, pairs: pd.DataFrame
    ) -> None:
        """`photos` and `pairs` are the training data of the identity loss and of the caption loss."""
        self.model, self.pairs = copy.deepcopy(model), with_captions(pairs)
        first = first.but(precision="fp32", centroid_pictures=1)
        self.identity, self.identity_on_pairs = (
            Stage1Objective(first, table, None, self.model.image).to(model.device)
            for table in (photos, self.pairs)
        )
        self.caption = Stage2Objective(second.but(precision="fp32", frozen=False), pairs, self.model).to(
            model.device
        )
        self.layers: dict[str, list[Tensor]] = {}
        tower, branch = self.model.image, self.model.branch
        for_photos = (
            {*tower.trunk.cut(branch.blocks)[1].parameters(), *tower.neck.parameters()} if branch else set()
        )
        for name, parameter in tower.named_parameters():
            if parameter.requires_grad and parameter not in for_photos:
                self.layers.setdefault(layer_of(name), []).append(parameter)
        self.layers = dict(sorted(self.layers.items(), key=lambda layer: layer[0] == "top"))
        self.weights = [weight for layer in self.layers.values() for weight in layer]
        self.caption.train()
        for objective in (self.identity, self.identity_on_pairs):
            objective.train().start_epoch(0)  # finds the centroids

    def gradients(self, turn: int) -> dict[str, Gradient]:
        """Of the batches of this turn."""
        (photos,), (pairs,), (same,) = (
            objective.load([(turn, 0)]) for objective in (self.identity, self.caption, self.identity_on_pairs)
        )
        captions = self.pairs["captions"].iloc[same["rows"].tolist()].list[0].tolist()
        same["captions"] = self.model.text_tower.tokenizer(captions)
        found = {
            "identity": self._gradient(self.identity.total(self.identity(photos))),
            "same identity": self._gradient(self.identity.total(self.identity_on_pairs(same))),
        }
        for name, batch in (("caption", pairs), ("same caption", same)):
            found[name], found[f"{name}, shuffled"] = self._caption_gradients(batch, turn)
        return found

    def effects(self, gradients: dict[str, Gradient], held_out: Batch) -> Iterator[dict[str, Any]]:
        """What a step on each task does to each held-out loss, in percent of that loss.

        Like Adam's, the step moves every weight equally far. The change is half the difference between a
        step down and a step up, which cancels the rise that any large enough step brings.
        """
        start = torch.cat([weight.detach().flatten() for weight in self.weights])
        for task in ("identity", "caption"):
            step, losses = STEP * self.caption.arm.optimiser.image_rate * _whole(gradients[task]).sign(), []
            for moved in (start - step, start + step):
                _write(moved, self.weights)
                losses.append(self._held_out_losses(held_out))
            for name, down in losses[0].items():
                change = 100 * (down - losses[1][name]) / max(down + losses[1][name], 1e-12)
                yield {"step on": task, "held-out loss": name, "change": change}
        _write(start, self.weights)

    def held_out(self, photos: Benchmark, captions: Benchmark, turn: int) -> Batch:
        """A batch of each task's validation people, not augmented."""
        rng, size, device = np.random.default_rng(turn), self.model.spec.image.size, self.model.device
        shape = self.identity.arm.batch
        shape = shape.but(size=min(shape.people, photos.gallery["person"].nunique()) * shape.per_person)
        rows = photos.gallery.iloc[PersonSampler(photos.gallery, shape)(rng)]
        pairs = captions.query.sample(min(self.caption.arm.batch, len(captions.query)), random_state=rng)
        batch = {"captions": self.model.text_tower.tokenizer(pairs["caption"].tolist())}
        for prefix, table in (("photo_", rows), ("", pairs)):
            batch[f"{prefix}pixels"] = send(read_images(table["path"].tolist(), size), device)
            batch[f"{prefix}person"] = send(torch.from_numpy(pd.factorize(table["person"])[0]), device)
        return batch

    @torch.no_grad()
    def _held_out_losses(self, batch: Batch) -> dict[str, float]:
        # Strangers have no centroids, so of the identity terms `instance` stands for all.
        seen = self.model.image(batch["photo_pixels"]).pooled
        identity = instance(seen, seen, batch["photo_person"], tau=self.identity.arm.temperatures.instance)
        torch.manual_seed(0)  # the same dropout before and after
        caption = torch.stack(list(self.caption.pair_losses(batch).values()))
        return {"identity": float(identity.mean()), "caption": float(caption.mean())}

    def _caption_gradients(self, batch: Batch, turn: int) -> Iterator[Gradient]:
        """With the true captions, then with each given to another picture at random."""
        person, loss = batch["person"], self.caption.arm.loss
        image = self.model.image_heads(self.model.image_tokens(batch["pixels"]))
        with torch.no_grad():
            text = self.model.text_heads(batch["captions"])
        for order in (np.arange(len(person)), np.random.default_rng(turn).permutation(len(person))):
            losses = torch.stack([loss(image[head], text[head][order], person) for head in image])
            yield self._gradient(losses.sum() / (1 if loss.is_triplet else len(person)))

    def _gradient(self, loss: Tensor) -> Gradient:
        parts = iter(torch.autograd.grad(loss, self.weights, retain_graph=True, materialize_grads=True))
        return {name: torch.cat([next(parts).flatten() for _ in own]) for name, own in self.layers.items()}


COMPARISONS = {
    "the two tasks": ("identity", "caption"),
    "shuffled captions": ("identity", "caption, shuffled"),
    "same pictures": ("same identity", "same caption"),
    "same pictures, shuffled": ("same identity", "same caption, shuffled"),
    "identity twice": ("identity", "earlier identity"),
    "captions twice": ("caption", "earlier caption"),
}


def measure(probe: Probe, held_out: tuple[Benchmark, Benchmark] | None, turns: int) -> dict[str, list[Any]]:
    """For each turn, rows of `angles`; and of `effects`, if there are held-out photos and captions."""
    angles, effects = list[Any](), list[Any]()
    for turn, (earlier, found) in enumerate(pairwise(map(probe.gradients, range(turns + 1)))):
        known = found | {f"earlier {name}": gradient for name, gradient in earlier.items()}
        for comparison, (first, second) in COMPARISONS.items():
            angles += [{"comparison": comparison, **row} for row in compared(known[first], known[second])]
        if held_out:
            effects += probe.effects(found, probe.held_out(*held_out, turn))
    return {"angles": angles, "effects": effects}


def compared(first: Gradient, second: Gradient) -> Iterator[dict[str, Any]]:
    """By layer, then for all: the cosine, and the length of `second` over that of `first`.

    The cosine of all is the layers' mean, by their sizes. Taken plainly it would be that of the stem, whose
    few gradients are by far the largest, though Adam moves every weight about equally far.
    """
    cosines = {
        layer: float(torch.cosine_similarity(first[layer], second[layer], 0, 1e-30)) for layer in first
    }
    cosines[ALL] = float(np.average(list(cosines.values()), weights=[len(part) for part in first.values()]))
    for layer, cosine in cosines.items():
        a, b = (_whole(each) if layer == ALL else each[layer] for each in (first, second))
        yield {"layer": layer, "cosine": cosine, "ratio": float(b.norm() / a.norm().clamp(min=1e-30))}


def margin(values: pd.Series) -> float:
    """Half the width of the 95% interval of their mean."""
    return stdtrit(len(values) - 1, 0.975) * values.sem()


def layer_of(parameter: str) -> str:
    if block := re.search(r"(?:layer|blocks|stages)[._]?(\d+)", parameter):
        return f"block {block[1]}"
    return "top" if re.search(r"widen|neck|\.top\.|ln_post|net\.proj|net\.layernorm", parameter) else "stem"


def _whole(gradient: Gradient) -> Tensor:
    return torch.cat(list(gradient.values()))


@torch.no_grad()
def _write(flat: Tensor, weights: list[Tensor]) -> None:
    for weight, part in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
        weight.copy_(part.view(weight.shape))
