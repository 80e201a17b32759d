"""Every notebook, run for real on `smoke`."""

import json
import re
import shutil

import nbformat
import pandas as pd
import pytest

from tests.helpers import run_study
from unireid.batch import runner

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("notebooks")]
NOTEBOOKS = runner.chosen_notebooks([])
CLAIMS = [
    "4.1",
    "4.2a",
    "4.2b",
    "4.2c",
    "4.3a",
    "4.3b",
    "4.3c",
    "4.4a",
    "4.4b",
    "ablation",
    "4.5a",
    "4.5b",
    *(f"4.6{x}" for x in "abcde"),
    *(f"lab {x}" for x in "abcdefgh"),
]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """With the kernel `python3` pointing at another environment."""
    out = tmp_path_factory.mktemp("study")
    (out / "kernels/python3").mkdir(parents=True)
    (out / "kernels/python3/kernel.json").write_text(
        json.dumps({"argv": ["no-such-python"], "language": "python"})
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUPYTER_PATH", str(out))
        patch.setattr(runner, "side_by_side", lambda _: 2)
        assert run_study(out) == 0
    return out / "smoke"


@pytest.mark.parametrize("notebook", NOTEBOOKS[:-1], ids=lambda file: file.stem)
def test_each_notebook_leaves_scores_tables_and_a_umap(finished, notebook):
    number = notebook.name[:2]
    rows = pd.read_csv(finished / "results.csv", dtype={"notebook": str}).query("notebook == @number")
    assert set(rows["task"]) == {"i2i", "t2i"} and rows["value"].between(0, 100).all()
    assert rows["marks"].str.contains("simulated").all()
    for pattern in (
        notebook.name,
        f"figures/{number}_*umap*.png",
        f"tables/{number}_scores.csv",
        f"tables/{number}_scores.tex",
    ):
        assert list(finished.glob(pattern)), pattern


def test_every_arm_of_the_lab_is_scored_on_notebook_00s_benchmarks(finished):
    rows = pd.read_csv(finished / "results.csv", dtype={"notebook": str})
    places = rows.groupby(["notebook", "arm"]).apply(lambda own: set(own["task"] + own["benchmark"]))
    assert {"frozen", "unfrozen", "separate", "pcgrad", "branch", "chosen"} < set(places["08"].index)
    assert all(own == places["00", "two_stage"] for own in places["08"])
    assert (finished / "figures/08_dial.png").exists() and (finished / "model_chosen/model.json").exists()


def test_headless_a_figure_stands_in_for_each_widget(finished):
    for number in ("01", "02", "03", "04", "05", "06", "08", "09"):
        assert (finished / f"figures/{number}_umap_explorer.png").exists()
        assert "vnd.jupyter.widget" not in next(finished.glob(f"{number}_*.ipynb")).read_text()


def test_the_report_is_one_offline_page_that_opens_with_every_claim(finished):
    card = pd.read_csv(finished / "tables/scorecard.csv", dtype=str)
    assert [claim for claim in card["id"].unique() if "control" not in claim] == CLAIMS
    assert card.query("verdict == 'not tested'")["id"].str.contains("lab").all()  # smoke has no warm start
    assert "Trained on some of the test people" in card.set_index("id").loc["4.6a", "note"]
    page = (finished / "report.html").read_text()
    assert page.index('id="scorecard"') < page.index("<img") and page.count("<section") == len(NOTEBOOKS)
    assert page.count("<img") == len(list(finished.glob("figures/*.png")))
    assert not re.search(r'(src|href)="(?!data:|#)|<script', page)
    assert "leave out training noise" in page and not re.search(r"(?i)± nan", page)
    assert "The correction can change" not in page  # Each section has the final verdicts.
    assert "built to meet the paper" in page and "These premises FAIL here" in page


def test_compared_arms_are_whole_clean_and_equally_long(finished):
    card = pd.read_csv(finished / "tables/scorecard.csv", dtype=str, keep_default_na=False).set_index("id")
    assert len(card.loc["ablation"]) == 7
    assert "test people" not in "".join(card.loc[["4.6d", "4.6e"], "note"])
    ours, rde = re.findall(r"(\d+ \+ \d+) steps", card.loc["4.1", "budgets"])
    assert ours == rde
    premises = pd.read_csv(finished / "tables/00_premises.csv")
    assert list(premises)[:4] == ["premise", "measured", "needed", "holds"] and len(premises) == 8


def test_runs_were_trained_beside_the_notebooks(finished):
    trained_inside = [
        file.name[:2] for file in sorted(finished.glob("*.ipynb")) if "seed 0:" in file.read_text()
    ]
    assert trained_inside == []


def test_scores_reach_the_terminal_after_training_too(finished, capsys):
    runner._print_scores(finished / NOTEBOOKS[2].name)
    assert re.search(r"(?s)mAP.*pair_only +\d", capsys.readouterr().out)


def test_a_second_study_has_nothing_to_train(finished, capsys):
    assert run_study(finished.parent, "--dry-run") == 0
    assert "In all: 0 runs to train" in capsys.readouterr().out


def test_a_failed_notebook_is_named_and_the_others_still_run(finished, tmp_path, monkeypatch, capfd):
    broken = nbformat.v4.new_notebook(metadata=nbformat.read(NOTEBOOKS[0], 4).metadata)
    broken.cells = [nbformat.v4.new_code_cell("raise KeyError('<b>lost')")]
    nbformat.write(broken, tmp_path / "00_broken.ipynb")
    monkeypatch.setattr(runner, "chosen_notebooks", lambda *_: [tmp_path / "00_broken.ipynb", NOTEBOOKS[5]])
    folder = shutil.copytree(finished, tmp_path / "smoke")
    (folder / "figures/05_bars.png").unlink()
    assert run_study(tmp_path) == 1
    printed = capfd.readouterr()
    assert re.search(r"00_broken.ipynb failed in cell \[\d\], `raise KeyError.*lost", printed.err)
    assert re.search(r"(?s)Scorecard.*4\.1 .*lab h .*Report: ", printed.out)
    assert (folder / "figures/05_bars.png").exists()
    assert "&lt;b&gt;lost" in (folder / "report.html").read_text()
    assert len(pd.read_csv(folder / "results.csv")) == len(pd.read_csv(finished / "results.csv"))
