"""One job for each run, and training on a machine that has none of the notebooks' tools."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, refused, run_study
from tests.processes import forks, started
from unireid.cli import main

BARE = """
import sys
absent = "IPython ipykernel ipywidgets jupyter_client jupyter_core jscatter anywidget nbformat nbclient"
sys.modules.update(dict.fromkeys([*absent.split(), "nbconvert", "papermill", "umap", "torchjd", "zmq"]))
from unireid.cli import main
from pathlib import Path
from unireid.study import Study
study = Study("mine", profile="smoke")
study.run({"mine": study.stage2(study.stage1())})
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
    assert len(list(tmp_path.glob("smoke/scores/*/test-*"))) == 2
    options = ["study", "--profile", "smoke", "--only", "00", "--out", tmp_path]
    assert "has no run" in refused(capsys, *options, "--run", "")  # as from a variable that is not set
    assert "has no run" in refused(capsys, *options, "--run", first["id"], "--set", "stage1.epochs=1")


@pytest.mark.slow
def test_the_commands_that_a_node_runs_need_no_notebook_tools(tmp_path):
    done = subprocess.run([sys.executable, "-c", BARE], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


SLURM = """
unireid() { :; }
jq() { printf 'one\\ntwo\\tone\\nthree\\ttwo\\n'; }
squeue() { [ "$4" = one ] && echo 7; }
sbatch() { echo "$*" >> submitted; echo "$(wc -l < submitted)0;cluster"; }
"""


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_the_manuals_slurm_script_chains_jobs_and_doubles_none(tmp_path):
    script = re.search(r"(?s)```bash\n(.*?)```", (ROOT / "docs/gpus.md").read_text())[1]
    subprocess.run(["bash", "-c", SLURM + script], cwd=tmp_path, check=True)
    found = re.findall(r"--job-name (\S+) .*afterok:(\S+)", (tmp_path / "submitted").read_text())
    waits = {name: set(ids.split(":")) for name, ids in found}
    assert waits == {"two": {"7"}, "three": {"10"}, "unireid-report": {"7", "10", "20"}}
