import pandas as pd
import pytest

import unireid
from tests.helpers import COLUMNS, saved_csv
from unireid import UserError
from unireid.cli import main
from unireid.data import read_dataset
from unireid.study import finetune


@pytest.mark.filterwarnings("ignore:.*simulated")
@pytest.mark.parametrize("columns", [COLUMNS, COLUMNS[:2]], ids=["captions", "none"])
@pytest.mark.slow
def test_a_finetuned_model_indexes_and_searches(shop, two_stage, tmp_path, capsys, columns):
    file, old, new = shop(*columns), two_stage.folder / "model", tmp_path / "tuned"
    assert main(["finetune", str(old), str(file), "--out", str(new), "--steps", "4"]) == 0
    printed = capsys.readouterr()
    assert "after" in printed.out and ("photo queries only" in printed.err) == ("caption" not in columns)
    assert main(["index", str(new), str(file.parent), "--out", str(tmp_path / "index")]) == 0
    assert main(["search", str(tmp_path / "index"), "--image", str(file.parent / "7/0.png")]) == 0
    assert main(["search", str(tmp_path / "index"), "--text", "a coat"]) == ("caption" not in columns)
    with pytest.raises(UserError, match="would be lost"):
        finetune(old, file, new)


@pytest.mark.slow
def test_finetuning_learns_the_people_it_is_given(shop, two_stage, tmp_path):
    table = pd.read_csv(file := shop(), dtype=str, keep_default_na=False)
    saved_csv(table[:12].assign(split="train"), file)
    assert finetune(two_stage.folder / "model", file, tmp_path / "tuned", steps=60, rate=1e-2).empty
    pictures = read_dataset(file)

    def photo_map(model):
        rows, own = model.embed_images(pictures["path"]), range(12)
        return unireid.metrics.evaluate(rows, rows, pictures["identity"], pictures["identity"], own, own).map

    assert photo_map(unireid.load(tmp_path / "tuned")) > photo_map(two_stage.model) + 10
