import pytest

from tests.helpers import put_notebook
from unireid import UserError
from unireid.batch.kernel import execute
from unireid.study.parameters import Parameters

pytestmark = pytest.mark.slow


def test_a_notebook_touches_no_other(tmp_path):
    codes = [
        "import os, torch; left = 1; torch.cat = None; os.environ['LEFT'] = '1'; os.chdir('..')",
        f"import os, torch; assert torch.cat and 'left' not in dir() and 'LEFT' not in os.environ\n"
        f"assert os.getcwd() == {str(tmp_path.cwd())!r}",
    ]
    for code in codes:
        execute(put_notebook(tmp_path / "{in}.ipynb", code), tmp_path / "out.ipynb", Parameters(), {})
    assert '"completed"' in (tmp_path / "out.ipynb").read_text()


def test_a_plain_plot_is_shown_as_in_any_kernel(tmp_path):
    execute(
        put_notebook(tmp_path / "in.ipynb", "import seaborn; seaborn.histplot([1]);"),
        tmp_path / "out.ipynb",
        Parameters(),
        {},
    )
    assert "image/png" in (tmp_path / "out.ipynb").read_text()


def test_a_dead_kernel_and_a_damaged_notebook_are_named(tmp_path):
    with pytest.raises(UserError, match="its kernel died"):
        execute(
            put_notebook(tmp_path / "in.ipynb", "import os; os._exit(1)"),
            tmp_path / "out.ipynb",
            Parameters(),
            {},
        )
    (tmp_path / "in.ipynb").write_text("{")
    with pytest.raises(UserError, match="is no notebook"):
        execute(tmp_path / "in.ipynb", tmp_path / "out.ipynb", Parameters(), {})
