import subprocess
import sys

import psutil


def test_runs_side_by_side_end_with_a_killed_study(tmp_path):
    command = (
        "import unireid.cli as c, unireid.study.side_by_side as s; s.processes_for = lambda _: 2; c.main()"
    )
    options = ["study", "--profile=smoke", "--only=04", f"--out={tmp_path}", "--set=stage1.steps=100000"]
    study = psutil.Popen([sys.executable, "-c", command, *options], stderr=subprocess.PIPE, text=True)
    try:
        assert any(line.startswith("Training dynamix") for line in study.stderr)
        workers = study.children()
    finally:
        study.kill()
    study.communicate(timeout=120)  # The pipe closes only when all who share it have ended.
    assert len(workers) >= 2
