import subprocess
import sys

import pytest

from tests.notebooks.cells import NOTEBOOKS, code_of

CELLS = """
from IPython.core.interactiveshell import InteractiveShell
import sys

for cell in ["import unireid", "raise KeyboardInterrupt", "import absent", *["import stopped"] * 2]:
    print("cell", file=sys.stderr)
    InteractiveShell.instance().run_cell(cell)
"""


@pytest.mark.slow
def test_only_a_cell_that_ends_inside_an_import_says_to_restart_the_kernel(tmp_path):
    (tmp_path / "stopped.py").write_text("raise KeyboardInterrupt")
    said = subprocess.run([sys.executable, "-c", CELLS], cwd=tmp_path, capture_output=True, text=True).stderr
    assert ["restart the kernel" in each for each in said.split("cell\n")[1:]] == [False] * 3 + [True] * 2


@pytest.mark.parametrize("number", range(len(NOTEBOOKS)))
def test_unireid_is_imported_before_any_slow_library(number):
    assert (
        code_of(number)[1].removeprefix("from functools import partial\n\n").split()[1].startswith("unireid")
    )
