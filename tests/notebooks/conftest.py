import pytest

from tests.notebooks.cells import run_cells


@pytest.fixture(scope="session")
def lesson():
    """Notebook 08's toy, and the checks of its exercises."""
    return run_cells("08", "def on_circle", "class Toy", "def check(")
