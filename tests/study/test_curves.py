"""What can be watched while a run trains, and who can read what it leaves."""

import os

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import same_weights, smoke_study
from unireid import load
from unireid.search import build_index
from unireid.study import cache
from unireid.training import loop


@pytest.mark.slow
def test_the_curves_grow_as_it_trains_and_go_on_after_an_interruption(open_study, monkeypatch):
    study, take_step, rows = (
        open_study(overrides={"stage1.epochs": 4, "stage1.watches": 2}),
        loop.take_step,
        [],
    )

    def watched(*given):
        rows.append(sum(len(pd.read_csv(file)) for file in study.folder.glob("runs/*/history.csv")))
        if len(rows) == 8:
            raise KeyboardInterrupt
        return take_step(*given)

    monkeypatch.setattr(loop, "take_step", watched)
    monkeypatch.setattr(cache, "CHECKPOINT_SECONDS", 1000)  # So it starts again, and what it logged is void.
    with pytest.raises(KeyboardInterrupt):
        study.train(study.stage1())
    assert rows == [0, 0, 0, 3, 3, 3, 6, 6]
    run = study.train(study.stage1())
    (folder,) = {file.parent for file in run.folder.glob("*/events.*")}
    board = EventAccumulator(str(folder)).Reload()
    for tag, column in {"loss/instance": "loss_instance", "rate": "rate"}.items():
        assert [each.value for each in board.Scalars(tag)] == pytest.approx(run.history[column].tolist())
    assert [each.step for each in board.Scalars("val/i2i")] == [0, 6, 12]
    assert [each.value for each in board.Scalars("val/i2i")] == pytest.approx(
        run.validation["val_i2i"].tolist()
    )
    assert min(each.value for each in board.Scalars("images_per_second")) > 0


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs a umask")
@pytest.mark.filterwarnings("ignore:This model was trained on simulated")
def test_every_file_follows_the_umask(tmp_path_factory, bert):
    usual = os.umask(0o002)
    try:
        study = smoke_study(
            out := tmp_path_factory.mktemp("umask") / "out",
            overrides={"stage2.text": dict(bert) | {"width": None}},
        )
        study.compare(study.run({"arm": (arm := study.stage2(study.stage1()))}))
        build_index(
            study.export(study.train(arm)), next(study.folder.glob("data/sim_plaza-*")), out / "index"
        )
    finally:
        os.umask(usual)
    assert not [
        file for file in out.rglob("*") if file.stat().st_mode & 0o777 != (0o775 if file.is_dir() else 0o664)
    ]


@pytest.fixture(scope="module")
def watched(shared_study):
    frozen = shared_study.stage2(shared_study.stage1(), watches=4)
    return shared_study.trained({"frozen": frozen, "unfrozen": frozen.but(frozen=False, snapshots=4)})


@pytest.mark.slow
def test_watching_within_an_epoch_changes_nothing(shared_study, watched):
    run = watched["unfrozen"]
    assert same_weights(run.model, shared_study.train(run.arm.but(watches=0, snapshots=0)).model)
    assert list(run.snapshots) == [0, 0.5, 1, 1.5] and run.validation.index.tolist() == [0, 0.5, 1, 1.5, 2]
    assert same_weights(load(run.snapshots[0]).image, run.start.model.image)


@pytest.mark.slow
def test_the_curves_start_together_and_end_at_the_validation_scores(shared_study, watched):
    curves = shared_study.curves({name: run.arm for name, run in watched.items()})
    curves = curves.set_index(["arm", "step"])[["i2i", "t2i"]]
    assert (
        curves.loc["frozen"].index.tolist() == [0, 2, 4, 6, 8] and curves.loc["frozen", "i2i"].nunique() == 1
    )
    assert curves.loc["frozen", 0].equals(curves.loc["unfrozen", 0].rename(("frozen", 0)))
    final = shared_study.validated({"unfrozen": watched["unfrozen"].arm})
    assert np.allclose(curves.loc["unfrozen", 8], final.loc[0, ["i2i", "t2i"]])
