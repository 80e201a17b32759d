"""`unireid.explore`, on images that belong to no study."""

import pandas as pd
import pytest

import unireid
from tests.helpers import put_pictures
from unireid import UserError
from unireid.models.model import ReidModel
from unireid.search import build_index

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This model was trained on simulated")]
NAMES = [f"day {day}/{number}.png" for day in (1, 2) for number in range(4)]


@pytest.fixture
def models(two_stage):
    return [two_stage.folder / "model", two_stage.start.folder / "model"]


@pytest.fixture
def crops(tmp_path):
    put_pictures(tmp_path / "crops", *NAMES)
    return tmp_path / "crops"


def points_of(explorer, folder):
    explorer.export(folder / "points.parquet")
    return pd.read_parquet(folder / "points.parquet")


@pytest.mark.parametrize("form", ["folder", "CSV"])
def test_images_need_no_labels(crops, models, tmp_path, form):
    (crops / "broken.png").touch()
    listing = tmp_path / "list.csv"
    listing.write_text("\n".join(["Path;note", *(f"crops/{name};x" for name in [*NAMES, "broken.png"])]))
    with pytest.warns(UserWarning, match="broken.png"):
        explorer = unireid.explore(crops if form == "folder" else listing, models, interactive=True)
    points = points_of(explorer, tmp_path)
    assert len(points) == 2 * len(NAMES) and points[["person", "ap"]].isna().all(axis=None)
    own = points[points["model"] == str(models[0])]
    expected = unireid.load(models[0]).embed_images(own["path"])
    assert list(own["embedding"]) == [pytest.approx(row, abs=1e-5) for row in expected]
    controls = explorer._controls
    controls.plots[0].selection = [1]
    assert controls.results.value.count('class="found ') == 2 * (len(NAMES) - 1)
    assert "✗" not in controls.results.value and len(explorer.selection) == 1
    assert len(explorer.figure().axes) == 2


def test_with_labels_it_shows_matches_and_ap(shop, models, tmp_path):
    explorer = unireid.explore(shop("path", "identity", "camera"), models[0], interactive=True)
    points = points_of(explorer, tmp_path)
    assert len(points) == 60 and points["person"].nunique() == 20 and points["ap"].notna().all()
    explorer._controls.lists[0].index = 0
    assert "AP " in explorer._controls.results.value


def test_a_public_set_opens_on_its_test_people(real_root, models, tmp_path):
    points = points_of(unireid.explore(real_root / "CUHK-PEDES", models[0]), tmp_path)
    assert points["modality"].value_counts().to_dict() == {"caption": 12, "picture": 6}


def test_an_index_lends_its_vectors_and_exports_them(crops, models, tmp_path, monkeypatch):
    index = build_index(models[0], crops, tmp_path / "index")
    index.export(tmp_path / "index.parquet")
    stored = pd.read_parquet(tmp_path / "index.parquet")
    assert list(stored) == ["file", "path", "embedding", "t2i_embedding"] and stored["file"].tolist() == NAMES
    monkeypatch.setattr(ReidModel, "heads_by_task", lambda *_: pytest.fail("embedded again"))
    points = points_of(unireid.explore(tmp_path / "index"), tmp_path)
    assert list(map(list, points["embedding"])) == list(map(list, stored["embedding"]))


def test_mistakes_are_named(crops, models, shop, tmp_path):
    (faulty := shop()).write_text(faulty.read_text() + "007/0.png,8,door 0,\n")
    (tmp_path / "empty").mkdir()
    for data, chosen, message in [
        (crops, models * 2, "one model or two"),
        (tmp_path / "nowhere", models, "does not exist"),
        (tmp_path / "empty", models, "holds no images"),
        (faulty, models, "another identity"),
    ]:
        with pytest.raises(UserError, match=message):
            unireid.explore(data, chosen)
