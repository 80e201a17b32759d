import subprocess
import sys

SCRIPT = """
import numpy as np
import torch
from unireid.data.loader import Loader, Shared

class Numbers(Shared):
    def __getitem__(self, key):
        return {"x": torch.tensor(self.values[key])}

    def doubled(self, key):
        return {"x": 2 * self[key]["x"]}

print("started")
numbers = Numbers()
numbers.values = np.array([1, 2])
loader = Loader(numbers)
loader.workers = 1
print([batch["x"].item() for batch in loader([1, 0], torch.device("cpu"))])
numbers.values[0] = 5
print([batch["x"].item() for batch in loader([0], torch.device("cpu"), Numbers.doubled)])
"""


def test_workers_see_later_writes_and_do_not_run_a_script_again(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True, check=True
    )
    assert (done.stdout.splitlines(), done.stderr) == (["started", "[2, 1]", "[10]"], "")
