"""One job for each run, on a machine that has none of the notebooks' tools."""

import json
import subprocess
import sys

import pytest

from tests.helpers import refused, run_study
from tests.processes import forks, started
from unireid.cli import main

BARE = """
import sys
absent = "IPython ipykernel ipywidgets jupyter_client jupyter_core jscatter anywidget nbformat nbclient"
sys.modules.update(dict.fromkeys([*absent.split(), "nbconvert", "papermill", "umap", "torchjd", "zmq"]))
from unireid.cli import main
from pathlib import Path
assert not main("study --profile smoke --only 00 08 --train-only --set stage2.epochs=1".split())
model, data = (str(next(Path().glob(f"*/*/{name}"))) for name in ("runs/stage2*/model", "data/sim_witness-*"))
assert not main(["evaluate", model, data, "--rerank"])
assert not main(["index", model, data, "--out", "index"])
assert not main(["search", "index", "--text", "a coat"])
assert not main("benchmark --only stage2 --tiny".split())
"""


def job(out, id, log):
    with log.open("w") as sys.stderr:
        sys.exit(run_study(out, "--only", "00", "--run", id))


@forks
@pytest.mark.slow
def test_jobs_train_the_listed_runs_and_two_for_one_run_train_it_once(tmp_path, capsys):
    def listed():
        capsys.readouterr()
        command = ["study", "--profile", "smoke", "--only", "00", "--device", "cuda", "--out", str(tmp_path)]
        assert main([*command, "--dry-run", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    first, second, other = listed()
    assert [run["waits_for"] for run in (first, second, other)] == [[], [first["id"]], []]
    logs = [tmp_path / "one.log", tmp_path / "two.log"]
    with (
        started(job, tmp_path, first["id"], logs[0]) as one,
        started(job, tmp_path, first["id"], logs[1]) as two,
    ):
        one.join(120), two.join(120)
        assert one.exitcode == two.exitcode == 0
    assert sum("step/s" in log.read_text() for log in logs) == 1
    assert run_study(tmp_path, "--only", "00", "--run", second["id"]) == 0
    assert [run["state"] for run in listed()] == ["cached", "cached", "to train"]
    assert len(list(tmp_path.glob("smoke/runs/*/scores/test-*"))) == 2
    options = ["study", "--profile", "smoke", "--only", "00", "--out", tmp_path]
    assert "has no run" in refused(capsys, *options, "--run", "")  # as from a variable that is not set
    assert "has no run" in refused(capsys, *options, "--run", first["id"], "--set", "stage1.epochs=1")


@pytest.mark.slow
def test_the_commands_that_a_node_runs_need_no_notebook_tools(tmp_path):
    done = subprocess.run([sys.executable, "-c", BARE], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
