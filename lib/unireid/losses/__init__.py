"""The losses of both stages, as pure functions of tensors. docs/method.md has their formulas.

Each takes raw features, works in fp32 or wider, and gives one loss per row.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize, softplus

# Stands in for minus infinity, whose gradients are NaN in a row with nothing else.
ABSENT = -1e9


# Identity, from images alone. These formulas are reconstructed.


def instance(online: Tensor, momentum: Tensor, identity: Tensor, *, tau: float = 0.1) -> Tensor:
    """Every image of the anchor's person should beat the other people's images."""
    positive = same_person(identity, online)
    return masked_mean(_against_negatives(cosine(online, momentum) / tau, positive), positive)


def augmentation(online: Tensor, momentum: Tensor, identity: Tensor, *, tau: float = 0.1) -> Tensor:
    """An augmented image should find its own clean view among other people's images."""
    return _against_negatives(cosine(online, momentum) / tau, same_person(identity, online)).diagonal()


def centroid(
    online: Tensor, centroids: Tensor, identity: Tensor, *, tau: float = 0.05, smoothing: float = 0.1
) -> Tensor:
    """Classify each image by its cosine with every person's centroid; `identity` indexes them."""
    logits = cosine(online, centroids) / tau
    return cross_entropy(logits, identity, reduction="none", label_smoothing=smoothing)


def camera_centroid(
    online: Tensor,
    centroids: Tensor,
    owner: Tensor,
    identity: Tensor,
    *,
    tau: float = 0.07,
    hard_negatives: int = 50,
) -> Tensor:
    """Pull an image to its person's centroid in each camera, away from the nearest ones of other people."""
    logits = cosine(online, centroids) / tau
    positive = identity[:, None] == owner
    nearest = logits.masked_fill(positive, ABSENT).topk(min(hard_negatives, len(owner)), dim=1).values
    total = torch.logaddexp(masked_logsumexp(logits, positive), nearest.logsumexp(dim=1))
    return total - masked_mean(logits, positive)


def structure(features: Tensor, identity: Tensor, *, tau: float = 0.1) -> Tensor:
    """Keep the least similar image of the same person ahead of other people's.

    One loss per image, scaled so that their mean is the mean over images that have such a partner.
    """
    positive = same_person(identity, features)
    partner = positive & ~diagonal_mask(features)
    by_partner = _against_negatives(cosine(features, features) / tau, positive) * partner
    return by_partner.amax(dim=1) * len(features) / partner.any(dim=1).sum().clamp(min=1)


def _against_negatives(logits: Tensor, positive: Tensor) -> Tensor:
    """-log(e_ij / (e_ij + the sum of row i's negatives)): positives do not compete with each other."""
    return softplus(masked_logsumexp(logits, ~positive)[:, None] - logits)


# Matching. Row i of `image` and of `text` form pair i, and each loss covers both directions.


def tal(image: Tensor, text: Tensor, identity: Tensor, *, tau: float = 0.015, margin: float = 0.1) -> Tensor:
    """Triplet alignment: a margin between the positives and a soft maximum of all negatives."""
    positive = same_person(identity, image)

    def rows(similarity: Tensor) -> Tensor:
        negative = tau * masked_logsumexp(similarity / tau, ~positive)
        return _hinge(similarity, positive, negative, tau, margin)

    return _both_ways(rows, image, text)


def trl(image: Tensor, text: Tensor, identity: Tensor, *, tau: float = 0.015, margin: float = 0.1) -> Tensor:
    """Triplet ranking: a margin against the hardest negative, whose cosine is floored at 0 as in RDE."""
    positive = same_person(identity, image)

    def rows(similarity: Tensor) -> Tensor:
        return _hinge(similarity, positive, (similarity * ~positive).amax(dim=1), tau, margin)

    return _both_ways(rows, image, text)


def sdm(image: Tensor, text: Tensor, identity: Tensor, *, scale: float = 50.0) -> Tensor:
    """Similarity distribution matching: KL from the prediction to an even spread over the positives."""
    positive = same_person(identity, image)

    def rows(similarity: Tensor) -> Tensor:
        return _reverse_kl(scale * similarity, positive.to(similarity) / positive.sum(dim=1, keepdim=True))

    return _both_ways(rows, image, text)


def info_nce(image: Tensor, text: Tensor, identity: Tensor | None = None, *, scale: float = 50.0) -> Tensor:
    """CLIP's loss: only the pair itself is positive, so `identity` is ignored."""
    return _both_ways(lambda similarity: -(scale * similarity).log_softmax(dim=1).diagonal(), image, text) / 2


def iam(
    image: Tensor,
    text: Tensor,
    identity: Tensor,
    *,
    scale: float = 50.0,
    alpha: float | None = 0.6,
    reverse: bool = False,
) -> Tensor:
    """Identity-aware matching (reconstructed): cross-entropy with soft targets.

    The pair itself gets `alpha` and the person's other pairs share the rest; `alpha=None` spreads evenly.
    `reverse` uses SDM's direction of the KL divergence, the other reading of ReText's description.
    """
    positive = same_person(identity, image)

    def rows(similarity: Tensor) -> Tensor:
        count = positive.sum(dim=1, keepdim=True).to(similarity)
        own = 1 / count if alpha is None else torch.full_like(count, alpha).masked_fill(count == 1, 1)
        target = torch.where(diagonal_mask(image), own, positive * (1 - own) / (count - 1).clamp(min=1))
        if reverse:
            return _reverse_kl(scale * similarity, target)
        return -(target * (scale * similarity).log_softmax(dim=1)).sum(dim=1)

    return _both_ways(rows, image, text)


def _both_ways(rows: Callable[[Tensor], Tensor], image: Tensor, text: Tensor) -> Tensor:
    similarity = cosine(text, image)
    return rows(similarity) + rows(similarity.T)


def _hinge(similarity: Tensor, positive: Tensor, negative: Tensor, tau: float, margin: float) -> Tensor:
    # The weights favour the easiest positive. RDE's code stops their gradient; its paper does not say so.
    weights = (similarity / tau).masked_fill(~positive, ABSENT).softmax(dim=1).detach()
    has_negatives = (~positive).any(dim=1)
    return (margin - (weights * similarity).sum(dim=1) + negative).relu() * has_negatives


def _reverse_kl(logits: Tensor, target: Tensor) -> Tensor:
    log_prediction = logits.log_softmax(dim=1)
    return (log_prediction.exp() * (log_prediction - (target + 1e-8).log())).sum(dim=1)


# What both kinds share.


def cosine(rows: Tensor, columns: Tensor) -> Tensor:
    """All pairwise cosines, never in half precision: a temperature of 0.015 magnifies its rounding."""
    dtype = torch.promote_types(rows.dtype, torch.float32)
    with torch.autocast(rows.device.type, enabled=False):
        return normalize(rows.to(dtype), dim=1) @ normalize(columns.to(dtype), dim=1).T


def same_person(identity: Tensor, like: Tensor) -> Tensor:
    identity = torch.as_tensor(identity, device=like.device)
    return identity[:, None] == identity


def diagonal_mask(like: Tensor) -> Tensor:
    return torch.eye(len(like), dtype=torch.bool, device=like.device)


def masked_logsumexp(logits: Tensor, mask: Tensor) -> Tensor:
    logits = logits.masked_fill(~mask, ABSENT)
    # What lies further below the peak adds nothing, and on a CPU an exp that underflows is very slow.
    return logits.clamp(min=logits.detach().amax(dim=1, keepdim=True) - 50).logsumexp(dim=1)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean over the last axis where `mask` holds, and zero where it never does."""
    return (values * mask).sum(dim=-1) / mask.sum(dim=-1).clamp(min=1)
