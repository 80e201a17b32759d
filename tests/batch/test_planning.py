import re
import subprocess
import sys

from unireid.cli import main
from unireid.shelf import chosen_notebooks


def papermill(notebook, folder, *options):
    command = [
        sys.executable,
        "-m",
        "papermill",
        notebook,
        folder / "out.ipynb",
        "-p",
        "out",
        folder,
        *options,
    ]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_dry_run_needs_no_data_and_trains_nothing(tmp_path, capsys):
    assert main(["study", "--profile", "laptop", "--out", str(tmp_path), "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert "Not run: rde_large" in printed and "Expected layout" in printed
    assert not list(tmp_path.iterdir())


def test_plain_papermill_plans_and_refuses_a_typo(tmp_path):
    options = [
        "-p",
        "profile",
        "smoke",
        "-p",
        "seeds",
        "[0,1]",
        "-p",
        "interactive",
        "false",
        "-p",
        "plan_only",
        "true",
    ]
    assert papermill(chosen_notebooks(["00"])[0], tmp_path, *options).returncode == 0
    assert "6 to train" in (tmp_path / "out.ipynb").read_text() and not (tmp_path / "smoke/runs").exists()
    typo = papermill(chosen_notebooks(["00"])[0], tmp_path, "-p", "profle", "paper")
    assert typo.returncode and "There is no parameter profle" in typo.stderr


def test_the_paper_profile_plans_without_data(tmp_path, capsys):
    assert main(["study", "--profile", "paper", "--out", str(tmp_path), "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert "07_comparison" in printed and re.findall(r"Not run: (\w+)", printed) == ["warm", "branch_warm"]
    assert printed.count("Expected layout") == 13 and not list(tmp_path.iterdir())
