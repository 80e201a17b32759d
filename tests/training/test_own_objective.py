import copy
import sys

import pytest
import torch
from torch import nn

from tests.helpers import VIT, arm_of
from unireid import UserError, load
from unireid.models.storage import save
from unireid.training import Rehearsal, Stage1Objective, Stage2Objective, custom


def pair_loss(self, image, text, person):
    return 2 * Stage2Objective.pair_loss(self, image, text, person)


def by_pairs(objective, batch):
    return objective.pair_loss(batch)


@pytest.mark.parametrize(
    ("base", "methods", "cause"),
    [
        (Stage1Objective, {"pair_loss": pair_loss}, "`pair_loss`, which this objective never calls"),
        (Stage2Objective, {"side_terms": pair_loss}, "`side_terms`"),
        (Stage2Objective, {"pair_los": pair_loss}, "Did you mean `pair_loss`"),
        (
            Rehearsal,
            {"pair_loss": pair_loss, "forward": lambda *_: {}, "start_epoch": lambda *_: {}},
            "`pair_loss`",
        ),
    ],
)
def test_an_override_that_is_never_called_is_refused(base, methods, cause):
    with pytest.raises(UserError, match=cause):
        custom(type("Mine", (base,), methods))


@pytest.mark.parametrize(
    ("base", "methods"),
    [
        (Rehearsal, {"pair_loss": pair_loss, "weight": lambda *_: 1, "see": lambda *_: 1}),
        (Stage1Objective, {"pair_loss": pair_loss, "forward": torch.no_grad()(by_pairs)}),
        (Stage1Objective, {"pair_loss": pair_loss, "forward": lambda self, batch: by_pairs(self, batch)}),
        (Stage1Objective, {"identity_terms": pair_loss, "describe": lambda self: "for my own use"}),
    ],
)
def test_one_that_is_called_in_any_way_is_taken(base, methods):
    assert custom(type("Mine", (base,), methods)).name == "Mine"


class Adapter(nn.Module):
    """As in LoRA, it has no effect at first."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(1))

    def forward(self, values):
        return values + self.gain * values


def add(self, catalog, how):
    tower = getattr(self, "online", self.model.text)
    layer = next(part for part in tower.modules() if isinstance(part, nn.Linear))
    self.adapter = Adapter()
    if how == "parametrization":
        nn.utils.parametrize.register_parametrization(layer, "weight", Adapter())
    elif how == "module":
        tower.neck = nn.Sequential(tower.neck, Adapter())
    elif how == "hook":
        layer.register_forward_hook(lambda _, __, output: self.adapter(output))
    elif how == "forward":
        layer.forward = lambda rows, usual=layer.forward: usual(rows) + 1
    else:  # These leave the model as it is.
        self.teacher = copy.deepcopy(self.model.image)
        layer.register_forward_hook(lambda _, __, output: setattr(self, "watched", output))


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("how", ["parametrization", "module", "hook", "forward", "harmless"])
def test_what_a_saved_model_would_lack_is_refused_before_training(shared_study, build, stage, how):
    arm = shared_study.stage1() if stage == 1 else shared_study.stage2()
    kind = type("Mine", (Stage1Objective if stage == 1 else Stage2Objective,), {"setup": add})
    arm = arm.but(objective=custom(kind, how=how))
    if how == "harmless":
        assert all(weight.isfinite().all() for weight in build(arm).parameters())
    else:
        with pytest.raises(UserError, match="a saved one cannot hold"):
            build(arm)


def test_a_library_outside_site_packages_is_not_taken_for_the_users_code(tmp_path, monkeypatch):
    for name in ("their_library", "my_library"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("SCALE = 2\nodd = staticmethod(object())")
    (tmp_path / "their_library-1.dist-info").mkdir()
    (tmp_path / "their_library-1.dist-info/RECORD").write_text("their_library/__init__.py,,")
    monkeypatch.syspath_prepend(tmp_path)
    for name, count in (("their_library", 1), ("my_library", 2)):
        library, codes = __import__(name), set()
        for library.SCALE in (2, 3):
            methods = {"weight": lambda self, term, library=library: library.SCALE}
            codes.add(custom(type("Mine", (Stage2Objective,), methods)).code)
        del sys.modules[name]
        assert len(codes) == count


def test_merged_adapters_are_in_the_saved_model(shared_study, build, tmp_path):
    peft = pytest.importorskip("peft")

    class Lora(Stage2Objective):
        def setup(self, catalog):
            config = peft.LoraConfig(r=2, target_modules=["c_fc"], init_lora_weights=False)
            self.model.text.trunk = peft.get_peft_model(self.model.text.trunk, config)

        def merge_adapters(self, model):
            model.text.trunk = model.text.trunk.merge_and_unload()

    arm = shared_study.stage2(text=VIT)
    objective = build(arm.but(objective=custom(Lora)))
    save(objective.saved_model(), tmp_path / "model")
    saved, adapted, plain = (
        model.embed_texts("a coat") for model in (load(tmp_path / "model"), objective.model, build(arm).model)
    )
    assert saved == pytest.approx(adapted, abs=1e-5) and saved != pytest.approx(plain, abs=1e-3)


@pytest.mark.parametrize("kind", ["retext", "frozen"])
def test_both_stages_offer_what_the_manual_lists(shared_study, build, kind):
    objective = build(arm_of(shared_study, kind))
    [batch] = objective.load([(0, 0)])
    assert objective.see(batch)[:, 0].shape == (len(batch["person"]), objective.model.image.dim)
    assert objective.people == shared_study.data.training(objective.arm.datasets[:1])["person"].nunique()
