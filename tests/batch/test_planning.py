import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from unireid.batch.notebooks import chosen_notebooks
from unireid.batch.plans import NotebookPlans, arms_of
from unireid.cli import main
from unireid.study.profiles import Parameters


@pytest.mark.slow
def test_a_dry_run_needs_no_data_and_trains_nothing(tmp_path, capsys):
    assert main(["study", "--profile", "laptop", "--out", str(tmp_path), "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert "Not run: rde_large" in printed and "Expected layout" in printed
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_plain_papermill_plans_and_refuses_a_typo(tmp_path):
    def papermill(**given):
        options = [word for pair in {"out": tmp_path, **given}.items() for word in ("-p", *pair)]
        command = [sys.executable, "-m", "papermill", *chosen_notebooks(["00"]), tmp_path / "out.ipynb"]
        return subprocess.run([*command, *options], capture_output=True, text=True)

    assert papermill(profile="smoke", seeds="[0,1]", interactive="false", plan_only="true").returncode == 0
    assert "6 to train" in (tmp_path / "out.ipynb").read_text() and not (tmp_path / "smoke/runs").exists()
    typo = papermill(profle="paper")
    assert typo.returncode and "There is no parameter profle" in typo.stderr


@pytest.mark.slow
def test_the_paper_profile_plans_without_data(tmp_path, capsys):
    assert main(["study", "--profile", "paper", "--out", str(tmp_path), "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert "07_comparison" in printed and set(re.findall(r"Not run: (?:watched )?([a-z]+)", printed)) == {
        "warm",
        "lasting",
    }
    assert printed.count("Expected layout") == 13 and not list(tmp_path.iterdir())


def test_planning_runs_nothing_past_the_plan(tmp_path):
    start = f"from unireid.study import Study\nstudy = Study('10', profile='smoke', out={str(tmp_path)!r})\n"
    for source, arms in (("study.plan({'a': study.stage1()})\n1 / 0", ["a"]), ("1 / 0", [])):
        cell = {"cell_type": "code", "metadata": {}, "source": start + source}
        (tmp_path / "10_mine.ipynb").write_text(json.dumps({"cells": [cell]}))
        assert list(arms_of(tmp_path / "10_mine.ipynb", {})) == arms


def test_planning_finds_a_helper_in_the_working_folder_and_a_lessons_function(
    open_study, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    (tmp_path / "my_settings.py").write_text("SEED = 3")
    start = "import my_settings\nfrom unireid.study import Study\nstudy = Study('10', profile='smoke')"
    cells = [
        {
            "cell_type": "code",
            "metadata": {"tags": ["lesson"]},
            "source": "def name():\n    return 'a'\n1 / 0",
        },
        {"cell_type": "code", "metadata": {}, "source": start + "\nstudy.plan({name(): study.stage1()})"},
    ]
    (file := tmp_path / "10_mine.ipynb").write_text(json.dumps({"cells": cells}))
    plans = NotebookPlans([file], open_study().runs)
    assert not plans.failures and list(plans.of[file].arms) == ["a"]


@pytest.mark.parametrize("name", ["{a} $b$ 'c\" %41", os.fsdecode(b"caf\xe9")])
def test_any_path_reaches_a_notebook_as_it_is(tmp_path, name):
    given = Parameters(profile=tmp_path / name, out=tmp_path / name, data_root=tmp_path / name)
    arrived = Parameters.of_notebook(
        json.loads(json.dumps(given.for_papermill(), ensure_ascii=False).encode())
    )
    assert Path(arrived.profile) == arrived.out == arrived.data_root == tmp_path / name
