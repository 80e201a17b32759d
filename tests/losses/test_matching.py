import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import golden
from unireid import UserError, losses
from unireid.training.recipes import Matching
from unireid.training.stage2 import batch_loss

NAMES = {"TAL": "tal", "TRL": "trl", "SDM": "sdm", "InfoNCE": "info_nce"}
ALL = [*NAMES.values(), "iam"]


def features(seed, rows=6, dtype=torch.float64):
    return torch.randn(2, rows, 4, generator=torch.Generator().manual_seed(seed), dtype=dtype).unbind()


@pytest.mark.parametrize("precision", ["float64", "float32"])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("case", golden("rde_losses")["cases"], ids=lambda case: case["name"])
def test_losses_and_gradients_match_the_official_code(case, name, precision):
    dtype, expected, given = getattr(torch, precision), case["expected"][name][precision], case["params"]
    loss = Matching(name=NAMES[name], tau=given["tau"], margin=given["margin"], scale=given["logit_scale"])
    rtol, atol = (1e-4, 1e-4) if precision == "float32" else (0, 1e-5 if name == "SDM" else 1e-9)

    def close(found, wanted):
        torch.testing.assert_close(found, torch.tensor(wanted, dtype=dtype), rtol=rtol, atol=atol)

    for kind, clean in (("all_clean", [1] * 6), ("weighted", case["clean_weight"])):
        sides = {
            side: torch.tensor(case[side], dtype=dtype, requires_grad=True) for side in ("image", "text")
        }
        per_pair = loss(*sides.values(), torch.tensor(case["identity"]))
        total = batch_loss(loss, per_pair, torch.tensor(clean, dtype=torch.bool))
        total.backward()
        close(per_pair, expected["per_pair"])
        close(total, expected[kind]["loss"])
        for side, tensor in sides.items():
            close(tensor.grad.norm(), expected[kind][f"grad_norm_{side}"])
            if f"grad_{side}" in expected[kind]:
                close(tensor.grad, expected[kind][f"grad_{side}"])


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("people", [[0, 1, 2, 3], [7, 7, 7, 7], [7]])
def test_finite_at_cosine_one_in_half_precision_and_without_negatives(name, dtype, people):
    image = torch.ones(len(people), 4, dtype=dtype, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        per_pair = Matching(name=name, tau=0.01)(image, image, torch.tensor(people))
    per_pair.sum().backward()
    assert per_pair.dtype == torch.float32
    assert per_pair.isfinite().all() and image.grad.isfinite().all()
    if name in ("tal", "trl") and len(set(people)) == 1:
        assert not per_pair.any() and not image.grad.any()


@given(st.sampled_from(ALL), st.integers(0, 999), st.lists(st.integers(0, 2), min_size=6, max_size=6))
def test_a_loss_ignores_the_order_of_pairs_and_the_length_of_features(name, seed, people):
    (image, text), people = features(seed), torch.tensor(people)
    order, loss = torch.randperm(6, generator=torch.Generator().manual_seed(seed)), getattr(losses, name)
    torch.testing.assert_close(
        loss(3 * image[order], text[order] / 2, people[order]), loss(image, text, people)[order]
    )


def test_iam_spans_info_nce_and_uniform_targets():
    (image, text), people = features(0), torch.tensor([0, 0, 1, 1, 2, 2])
    torch.testing.assert_close(
        losses.iam(image, text, people, alpha=1), 2 * losses.info_nce(image, text, people)
    )
    torch.testing.assert_close(
        losses.iam(image, text, people, alpha=0.5), losses.iam(image, text, people, alpha=None)
    )
    torch.testing.assert_close(
        losses.iam(image, text, people, alpha=None, reverse=True), losses.sdm(image, text, people)
    )


def test_pair_only_counts_the_same_person_as_a_negative():
    image, text = features(1)
    alone = Matching(pair_only=True)(image, text, torch.zeros(6))
    assert alone.any()
    torch.testing.assert_close(alone, losses.tal(image, text, torch.arange(6)))


def test_an_unknown_loss_is_refused_with_the_valid_names():
    with pytest.raises(UserError, match=r"'tal', 'trl', 'sdm', 'info_nce' or 'iam'.*TAL\+id"):
        Matching.parse({"name": "TAL+id"})
