"""Every notebook, run for real on `smoke`."""

import json
import os
import re
import shutil

import nbformat
import pandas as pd
import pytest

from tests.helpers import put_notebook, run_study
from unireid.batch import runner

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("notebooks")]
NOTEBOOKS = runner.chosen_notebooks([])
CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium")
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
    *(f"lab {x}" for x in "abcdefghij"),
]


STORED = """
def _stored():
    from pathlib import Path

    busy = ("runs", "cache", "data", "scores", ".lock")  # Other processes train and score meanwhile.
    places = [place for place in Path(out, "smoke").glob("*") if place.name not in busy]
    files = [file for place in places for file in [place, *place.rglob("*")] if file.is_file()]
    return {file: file.stat().st_mtime_ns for file in files}
"""


def with_each_cell_twice(notebook, folder):
    """The second time, it must change no stored file. The report leaves that time out."""
    content = nbformat.read(notebook, 4)
    cells = [nbformat.v4.new_code_cell(STORED)]
    for cell in content.cells:
        cells.append(cell)
        if cell.cell_type == "code" and "parameters" not in cell.metadata.get("tags", ()):
            again = [
                "_before = _stored()",
                cell.source,
                "assert _stored() == _before, set(_stored().items() - _before.items())",
            ]
            cells += [nbformat.v4.new_code_cell(code, metadata={"tags": ["notebook-only"]}) for code in again]
    content.cells = cells
    nbformat.write(content, folder / notebook.name)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """With each cell run twice, and with the kernel `python3` pointing at another environment."""
    out = tmp_path_factory.mktemp("study")
    (out / "kernels/python3").mkdir(parents=True)
    (out / "kernels/python3/kernel.json").write_text(
        json.dumps({"argv": ["no-such-python"], "language": "python"})
    )
    for notebook in NOTEBOOKS:
        with_each_cell_twice(notebook, out)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUPYTER_PATH", str(out))
        patch.setattr(runner, "processes_for", lambda *_: (2, 1))
        assert run_study(out, "--notebooks", str(out)) == 0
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
        f"figures/{number}_*umap*.pdf",
        f"tables/{number}_scores.csv",
        f"tables/{number}_scores.tex",
    ):
        assert list(finished.glob(pattern)), pattern


def test_every_arm_of_the_lab_is_scored_on_notebook_00s_benchmarks(finished):
    rows = pd.read_csv(finished / "results.csv", dtype={"notebook": str})
    places = rows.groupby(["notebook", "arm"]).apply(lambda own: set(own["task"] + own["benchmark"]))
    assert {"frozen", "unfrozen", "separate", "pcgrad", "averaged", "cold_branch", "chosen"} < set(
        places["08"].index
    )
    assert all(own == places["00", "two_stage"] for own in places["08"])
    assert all(
        (finished / f"figures/{name}.png").exists() for name in ("02_forgetting", "08_forgetting", "08_map")
    )
    assert (finished / "model_chosen/model.json").exists()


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
    assert (
        page.index("What this study found")
        < page.index("freezing it is worth")
        < page.index("mean nothing")
        < page.index("<img")
        < page.index('id="scorecard"')
    )
    assert (
        page.count("What we found") == page.count("The limit. ") == 9 and "<math" in page and "$$" not in page
    )
    assert "&amp;#x27;" not in page and page.count("<section") == len(NOTEBOOKS)
    figures = [file for file in finished.glob("figures/*.png") if "explorer" not in file.name]
    assert page.count("<img") == 2 + len(figures)  # The lead stands twice, and 09 has its explorer.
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


def test_a_second_study_has_nothing_to_train(finished, capsys):
    assert run_study(finished.parent, "--dry-run") == 0
    assert "In all: 0 runs to train" in capsys.readouterr().out


def test_a_failed_notebook_is_named_and_an_edited_one_shows_no_old_score(finished, tmp_path, capfd):
    folder = shutil.copytree(finished, tmp_path / "smoke")
    put_notebook(tmp_path / "11_broken.ipynb", "raise KeyError('<b>lost')")
    edited = NOTEBOOKS[6].read_text().replace("study.stage2(encoder)", "study.stage2(encoder, epochs=1)")
    (tmp_path / NOTEBOOKS[6].name).write_text(edited)
    shutil.copyfile(NOTEBOOKS[5], tmp_path / "12_copy.ipynb")  # with the number and the claims that it had
    assert run_study(tmp_path, "--notebooks", str(tmp_path), "--only", "11", "12") == 1
    printed = capfd.readouterr()
    assert re.search(r"11_broken.ipynb failed in cell \[\d\], `raise KeyError.*lost", printed.err)
    assert re.search(r"(?s)mAP.*rde_untuned +\d.*Scorecard.*4\.1 .*lab j .*Report: ", printed.out)
    assert "&lt;b&gt;lost" in (folder / "report.html").read_text()

    before, after = (
        pd.read_csv(each / "results.csv", dtype={"notebook": str}) for each in (finished, folder)
    )
    assert after.query("notebook != '12'").values.tolist() == before.query("notebook != '06'").values.tolist()
    assert (folder / "figures/12_bars.png").read_bytes() == (folder / "figures/05_bars.png").read_bytes()
    card = pd.read_csv(folder / "tables/scorecard.csv", dtype=str)
    assert card.query("id == '4.5a'")["notebook"].tolist() == ["05"] and "4.6a" not in set(card["id"])
    assert not [file for file in folder.rglob("06[_.]*") if "kept" not in file.parts]


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
@pytest.mark.parametrize("width", [390, 683])
def test_the_report_can_be_read_on_a_narrow_screen(finished, width):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(
            viewport={"width": width, "height": 800}
        )
        page.goto((finished / "report.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        edges = "nodes => nodes.map(node => node.getBoundingClientRect().right)"
        assert max(page.eval_on_selector_all("#scorecard td, math[display=block] > *", edges)) <= width
        assert page.locator("nav").bounding_box()["y"] < 2000
