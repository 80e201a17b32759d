import subprocess
import sys

SCRIPT = """
import torch
from unireid.data.loader import Loader

print("started")
loader = Loader([{"x": torch.ones(1)}, {"x": torch.zeros(1)}])
loader.workers = 1
print([batch["x"].item() for batch in loader("__getitem__", [1, 0], torch.device("cpu"))])
"""


def test_workers_do_not_run_a_script_again(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines() == ["started", "[0.0, 1.0]"]
