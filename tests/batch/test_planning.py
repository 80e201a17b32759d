import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import put_notebook
from unireid.batch.notebooks import chosen_notebooks
from unireid.batch.plans import asked_by
from unireid.cli import main
from unireid.study.parameters import Parameters
from unireid.study.planning import Job, cost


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
    assert "The paper's claims, in 18 rows" in printed and "cannot be tested" not in printed
    assert "07_comparison" in printed and set(re.findall(r"Not run: (?:watched )?([a-z]+)", printed)) == {
        "warm",
        "lasting",
    }
    assert printed.count("Expected layout") == 13 and not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("call", ["plan", "run", "validated"])
def test_planning_takes_an_ordinary_notebook_and_ends_where_it_would_train(tmp_path, monkeypatch, call):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_settings.py").write_text("NAME = 'a'")
    notebook = put_notebook(
        tmp_path / "10_mine.ipynb",
        "%matplotlib inline\nimport my_settings\nfrom unireid.study import Study",
        "%%time\nstudy = Study('10', profile='smoke')",
        f"if True:\n    study.{call}({{my_settings.NAME: study.stage1()}})",
        "1 / 0",
    )
    arms, _ = asked_by(notebook, Parameters())
    assert list(arms) == ["a"] and not list(tmp_path.glob("outputs/smoke/runs"))


@pytest.mark.parametrize("name", ["{a} $b$ 'c\" %41", os.fsdecode(b"caf\xe9")])
def test_any_path_reaches_a_notebook_as_it_is(tmp_path, name):
    given = Parameters(profile=tmp_path / name, out=tmp_path / name, data_root=tmp_path / name)
    arrived = Parameters.of_notebook(
        json.loads(json.dumps(given.for_papermill(), ensure_ascii=False).encode())
    )
    assert Path(arrived.profile) == arrived.out == arrived.data_root == tmp_path / name


def test_runs_side_by_side_share_the_time():
    jobs = [Job(None, "arm", "id", state, 600) for state in ("cached", "to train", "to train")]
    assert cost(jobs) == "Runs: 1 cached, 2 to train. About 20 min."
    assert cost(jobs, in_parallel=2) == "Runs: 1 cached, 2 to train. About 10 min."
