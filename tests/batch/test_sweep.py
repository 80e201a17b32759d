import weakref

import pandas as pd
import pytest

from tests.helpers import refused
from unireid.batch import sweep
from unireid.cli import main


@pytest.mark.slow
def test_a_sweep_shares_stage_1_and_ends_in_validation_scores(open_study, tmp_path):
    study = open_study(seeds=[0, 1], overrides={"stage2.epochs": 1, "stage2.loss.margin": 0.4})
    values = ["stage2.loss.margin=0.1,0.4", "stage2.epochs=1", "image.size=[32,16]"]
    assert (
        main(["sweep", "--profile", "smoke", "--out", str(tmp_path), "--seeds", "0", "1", "--set", *values])
        == 0
    )
    assert [len(list(study.folder.glob(f"runs/stage{number}-*"))) for number in (1, 2)] == [2, 4]
    (file,) = study.folder.glob("tables/sweep_*.csv")
    table = pd.read_csv(file, index_col="setting")
    expected = study.validated({"arm": study.stage2(study.stage1())})["t2i"]
    assert table.loc["stage2.loss.margin=0.4", "T2I mAP"] == pytest.approx(expected.mean(), abs=0.01)
    assert rf"$\pm$ {expected.std():.1f}" in file.with_suffix(".tex").read_text()
    assert (study.folder / f"figures/{file.stem}.png").exists()
    assert not [*study.folder.glob("scores/*/test-*"), *study.folder.glob("results.csv")]


@pytest.mark.slow
def test_a_sweep_holds_the_data_of_one_value_at_a_time(open_study, tmp_path, monkeypatch):
    open_study()
    catalogs = weakref.WeakSet()
    held = []
    usual = sweep.Study

    def opened(*given, **options):
        held.append(len(catalogs))
        study = usual(*given, **options)
        catalogs.add(study.data)
        return study

    monkeypatch.setattr(sweep, "Study", opened)
    options = ["--profile", "smoke", "--out", str(tmp_path), "--dry-run"]
    assert main(["sweep", *options, "--set", "stage2.epochs=1,2,3,4"]) == 0
    assert held == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--set", "stage2.epochs=1"], "several values"),
        (["--set", "stage2.epochs=1,0"], "greater than 0"),
        (["--set", "stage2.epochs=1,2", "--notebook", "03", "--arms", "typo"], "Choose from: rde_large"),
    ],
)
def test_a_wrong_sweep_is_refused_before_it_trains(open_study, tmp_path, capsys, options, cause):
    folder = open_study().folder
    assert cause in refused(capsys, "sweep", "--profile", "smoke", "--out", tmp_path, *options)
    assert not list(folder.glob("runs/*"))
