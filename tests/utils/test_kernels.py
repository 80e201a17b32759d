"""The quicker kernels compute what torch's do."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity, linear

import unireid
from tests.helpers import CLIP, CNN
from unireid.models.model import ReidModel
from unireid.models.pretrained import PRETRAINED
from unireid.models.specs import HeadSpec, ImageSpec, ModelSpec, TextSpec
from unireid.utils import precision
from unireid.utils.precision import computing

CPU = torch.device("cpu")


@pytest.fixture(params=["clip", "siglip", "cnn"])
def model(request, siglip):
    torch.manual_seed(0)
    if request.param == "siglip":
        return ReidModel(siglip).eval()
    image = ImageSpec(**(CLIP if request.param == "clip" else CNN | {"pretrained": False}), size=(32, 16))
    return ReidModel(ModelSpec(image=image, text=TextSpec(**CLIP), heads=HeadSpec(token_dim=0))).eval()


def embeddings(model):
    images = np.random.default_rng(0).integers(256, size=(5, 32, 16, 3), dtype="uint8")
    return np.vstack([model.embed_images(images), model.embed_texts(["a red coat", "a coat"])])


def test_a_large_model_embeds_exactly_in_fp32_and_nearly_so_by_default(model, monkeypatch):
    usual = embeddings(model)
    monkeypatch.setattr(precision, "LARGE", 0)
    monkeypatch.setattr(ImageSpec, "is_steady", True)
    assert (embeddings(model) * usual).sum(axis=1).min() > 0.999
    model.precision = "fp32"
    np.testing.assert_allclose(embeddings(model), usual, atol=1e-5)


@pytest.mark.parametrize(("dtype", "least"), [(torch.float, 0.99999), (torch.bfloat16, 0.99)])
def test_gradients_are_those_of_the_usual_kernels(model, dtype, least):
    pixels = 255 * torch.rand(4, 3, 32, 16)
    weights = [weight for weight in model.image.parameters() if weight.ndim > 1]

    def gradient(*arithmetic):
        with computing(CPU, *arithmetic):
            loss = model.image(pixels, pooled_only=True).pooled[:, :8].float().square().sum()
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, weights)])

    assert cosine_similarity(gradient(dtype, True), gradient(torch.float), dim=0) > least


def test_a_weight_that_changes_in_any_way_is_read_anew():
    weight = torch.nn.Parameter(torch.ones(4, 8))
    weight.grad = torch.ones(4, 8)
    fused = torch.optim.SGD([weight], lr=1, fused=True)
    with torch.no_grad():
        for change in lambda: weight[0, 1].add_(1), lambda: weight.data.add_(1), fused.step:
            change()
            with computing(CPU, torch.bfloat16, own_kernels=True):
                found = torch.cat([linear(torch.ones(1, 8), half) for half in weight.chunk(2)], dim=1)
            assert found[0].float().equal(weight.sum(dim=1))


def test_an_unknown_precision_is_refused():
    with pytest.raises(unireid.UserError, match="'auto' or 'fp32'"):
        unireid.load("clip", precision="int8")


def test_only_models_that_bf16_leaves_alone_embed_in_it(monkeypatch):
    monkeypatch.setattr(precision, "has_fast_bf16", lambda _: True)
    clip = PRETRAINED["clip"].image
    specs = [clip, PRETRAINED["siglip"].image, clip.but(size=(192, 96)), clip.but(neck=True)]
    found = [precision.embedding_dtype(CPU, "auto", True, spec.is_steady) for spec in specs]
    assert found == [torch.bfloat16, torch.bfloat16, torch.float, torch.float]


def test_weights_that_were_made_in_inference_mode_will_do():
    with torch.inference_mode(), computing(CPU, torch.bfloat16, own_kernels=True):
        assert linear(torch.ones(1, 2), torch.ones(3, 2)).tolist() == [[2, 2, 2]]
