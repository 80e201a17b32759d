from contextlib import closing
from pathlib import Path

import nbformat
import pytest

from unireid.batch.kernel import Kernel
from unireid.batch.notebooks import chosen_notebooks
from unireid.study.workspace import StudyFolder


@pytest.mark.slow
def test_a_notebook_starts_with_no_variable_of_the_last(tmp_path):
    kernel, metadata = Kernel(), nbformat.read(chosen_notebooks(["00"])[0], 4).metadata
    codes = [
        "import os; left = 1; os.chdir('..')",
        f"assert 'left' not in globals(); import os; assert os.getcwd() == {str(Path.cwd())!r}",
    ]
    with closing(kernel):
        for code in codes:
            notebook = nbformat.v4.new_notebook(metadata=metadata, cells=[nbformat.v4.new_code_cell(code)])
            nbformat.write(notebook, tmp_path / "in.ipynb")
            assert kernel.execute(tmp_path / "in.ipynb", StudyFolder(tmp_path / "{out}"), {}) is None
    assert (tmp_path / "{out}/in.ipynb").exists()
