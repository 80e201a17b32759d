import pytest

from unireid import UserError
from unireid.batch import notebooks


def test_copying_again_keeps_edits_and_a_strangers_notebooks_are_not_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notebooks").mkdir()
    (mine := tmp_path / "notebooks/09_explorer.ipynb").write_text("mine")
    assert notebooks.chosen_notebooks(["9"]) != [mine]
    assert sum(not is_copied for is_copied in notebooks.copy_notebooks(mine.parent).values()) == 1
    assert notebooks.chosen_notebooks(["9"]) == [mine] and mine.read_text() == "mine"
    mine.with_name("09_explorer-Copy1.ipynb").touch()
    with pytest.raises(UserError, match="one number"):
        notebooks.chosen_notebooks([])
