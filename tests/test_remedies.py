import pickle

import numpy as np
import pytest
import torch
from conftest import CNN, VIT, same_weights
from unireid.data.pictures import read_pictures

import unireid
from unireid import UserError
from unireid.search import build_index, open_index
from unireid.study import serving_costs
from unireid.training import Rehearsal, Stage1Objective, Stage2Objective, custom
from unireid.training.loop import train

SOURCE = """
from unireid.training import Stage2Objective
SCALE = 2
def helper(loss):
    return SCALE * loss
class Mine(Stage2Objective):
    def pair_loss(self, image, text, person):
        return helper(super().pair_loss(image, text, person))
"""


class Scaled(Stage2Objective):
    def setup(self, catalog, by):
        self.by = by

    def pair_loss(self, image, text, person):
        return self.by * super().pair_loss(image, text, person)


class Tidy(Stage1Objective):
    def forward(self, batch):
        return super().forward(batch) | {"tidy": self.online.neck.weight.square().mean()}


@pytest.mark.parametrize("image", [{}, VIT, CNN], ids=["small", "transformer", "cnn"])
def test_a_branch_learns_for_text_and_leaves_photo_queries_bit_for_bit(shared_study, image, tmp_path):
    run = shared_study.train(shared_study.stage2(shared_study.stage1(image=image), heads={"branch": 1}))
    model, paths = run.model, shared_study.data.benchmark("t2i").gallery["path"].tolist()
    assert np.array_equal(model.embed_images(paths), run.start.model.embed_images(paths))

    pixels, fresh = read_pictures(paths, model.spec.image.size), shared_study.before_stage2(run).eval()
    assert torch.equal(*(features.pooled for features in fresh.look(pixels, True)))
    assert not torch.allclose(*(features.pooled for features in model.look(pixels, True)))

    passes = []
    first = next(
        part for part in model.image.modules() if isinstance(part, torch.nn.Conv2d | torch.nn.Linear)
    )
    first.register_forward_hook(lambda *_: passes.append(1))
    both = model.embed_pixels(pixels)
    assert len(passes) == 1 and np.array_equal(both["i2i"], run.start.model.embed_images(paths))

    folder = shared_study.export(run, "branch")
    with pytest.warns(match="simulated"):
        build_index(
            folder, shared_study.data.world.labels("sim_witness", shared_study.data.folder).parent, tmp_path
        )
        found = open_index(tmp_path).search("a red coat", top=3)
    again = unireid.load(folder)
    cosines = again.embed_images(found["path"], "t2i") @ again.embed_texts(["a red coat"])[0]
    assert np.allclose(found["score"], cosines, atol=1e-5)
    assert serving_costs({"branch": [model]}, paths)["numbers stored per picture"].item() == 3 * 16


def test_a_branch_cannot_be_longer_than_its_trunk(shared_study):
    with pytest.raises(UserError, match="has 2 blocks"):
        shared_study.train(shared_study.stage2(shared_study.stage1(), heads={"branch": 3}))


def test_stage_2_can_carry_on_with_stage_1s_text_tower(shared_study, build):
    first = shared_study.stage1(shared_dim=None)
    warm, cold = (build(shared_study.stage2(first, keep_text=keep)).model.text for keep in (True, False))
    taught = shared_study.train(first).model.text
    assert same_weights(warm, taught) and not same_weights(cold, taught)
    with pytest.raises(UserError, match="keep_text"):
        shared_study.stage2(shared_study.dynamix(), keep_text=True)


def test_an_objective_of_ones_own_is_trained_and_cached_by_its_settings(shared_study, two_stage):
    once, twice = (shared_study.train(two_stage.arm.but(objective=custom(Scaled, by=by))) for by in (1, 2))
    assert same_weights(once.model, two_stage.model) and once.folder != twice.folder
    assert np.allclose(twice.losses.iloc[0], 2 * once.losses.iloc[0])
    assert set(twice.record["arm"]["objective"]) == {"name", "code", "settings"}
    assert "tidy" in shared_study.train(shared_study.stage1(objective=custom(Tidy))).losses


def defined(source, file):
    file.write_text(source)
    exec(compile(source, file, "exec"), names := {"__name__": "__main__"})
    return custom(names["Mine"])


def test_an_edit_is_a_new_run_and_a_comment_is_not(tmp_path):
    first = defined(SOURCE, tmp_path / "a.py")
    assert defined(SOURCE.replace("* loss", "*  loss  # why"), tmp_path / "b.py").code == first.code
    for number, edit in enumerate([("= 2", "= 3"), ("* loss", "+ loss"), ("(image, text", "(text, image")]):
        assert defined(SOURCE.replace(*edit), tmp_path / f"{number}.py").code != first.code
    assert issubclass(pickle.loads(pickle.dumps(first)).kind, Stage2Objective)


def test_a_value_that_the_loss_reads_counts_too(tmp_path):
    for value in ("torch.tensor(2)", "torch.nn.Softplus(2)", "functools.partial(pow, 2)"):
        source = "import functools, torch" + SOURCE.replace("= 2", f"= {value}")
        assert (
            defined(source, tmp_path / "a.py").code
            != defined(source.replace("2)", "3)"), tmp_path / "a.py").code
        )


def test_a_variable_of_the_notebook_counts_only_where_the_loss_reads_it(tmp_path):
    method = "\n    def names(self, terms):\n        return [name for name in terms], lambda part: part\n"
    codes = {
        defined(f"name = part = terms = {value}{SOURCE}{method}", tmp_path / f"{value}.py").code
        for value in (1, 2)
    }
    assert len(codes) == 1

    def made(scale):
        class Enclosed(Stage2Objective):
            def forward(self, batch):
                return {name: scale * term for name, term in super().forward(batch).items()}

        return custom(Enclosed).code

    assert made(1) == made(1) != made(2)


def test_a_notebooks_class_can_be_used_again_after_training(shared_study, two_stage, tmp_path):
    first = defined(SOURCE, tmp_path / "a.py")
    shared_study.train(two_stage.arm.but(objective=first))
    assert custom(first.kind).code == first.code
    first.kind.pair_loss.__globals__["SCALE"] = 3
    with pytest.raises(UserError, match="has changed"):
        shared_study.train(two_stage.arm.but(objective=first, epochs=1))


def test_a_wrong_objective_is_explained(shared_study):
    with pytest.raises(UserError, match="'by'"):
        custom(Scaled, bye=2)
    with pytest.raises(UserError, match="subclass of Stage1Objective"):
        shared_study.train(shared_study.stage1(objective=custom(Scaled, by=1)))
    with pytest.raises(UserError, match="frozen=False"):
        shared_study.train(shared_study.stage2(shared_study.stage1(), objective=custom(Rehearsal)))


def test_rehearsal_adds_identity_to_the_same_captioned_batches(shared_study):
    unfrozen = shared_study.stage2(shared_study.stage1(), frozen=False, divide_from=None)
    plain, weak, strong = map(
        shared_study.train,
        [unfrozen, *(unfrozen.but(objective=custom(Rehearsal, weight=w)) for w in (0, 50))],
    )
    assert np.allclose(weak.losses[list(plain.losses)], plain.losses, rtol=1e-4)
    assert not np.allclose(strong.losses["identity"], weak.losses["identity"])


def test_rehearsal_resumes_to_the_same_weights(shared_study, two_stage, tmp_path):
    arm = two_stage.arm.but(frozen=False, objective=custom(Rehearsal))

    def built():
        start = unireid.load(two_stage.start.folder / "model", "cpu")
        return unireid.training.building.build_objective(arm, shared_study.data, start, torch.device("cpu"))

    def stop(epoch):
        if epoch == 2:
            raise KeyboardInterrupt
        return {}

    train(whole := built(), tmp_path / "whole.pt")
    with pytest.raises(KeyboardInterrupt):
        train(built(), tmp_path / "cut.pt", watch=stop)
    train(resumed := built(), tmp_path / "cut.pt")
    assert same_weights(whole, resumed)
