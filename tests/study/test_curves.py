"""What can be watched while a run trains, and who can read what it leaves."""

import os

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import smoke_study
from unireid.search import build_index
from unireid.study import runs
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
    monkeypatch.setattr(runs, "CHECKPOINT_SECONDS", 1000)  # So it starts again, and what it logged is void.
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
