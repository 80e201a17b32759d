import json
import os
import shutil
import sys
import warnings

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

import unireid
from tests.helpers import HOSTILE, put_pictures
from unireid import UserError, search, views
from unireid.cli import main
from unireid.models.storage import save
from unireid.search import folders, store

pytestmark = pytest.mark.filterwarnings("ignore:This model was trained on simulated")


@pytest.fixture
def model(two_stage, tmp_path):
    return shutil.copytree(two_stage.folder / "model", tmp_path / "model")


@pytest.fixture
def photos(tmp_path):
    put_pictures(tmp_path / "my photos [1]", "a.png", "b.JPG", "day (2)/Zoë é.webp", "day (2)/deep/d.jpeg")
    return tmp_path / "my photos [1]"


@pytest.fixture
def index(model, photos, tmp_path):
    search.build_index(model, photos, tmp_path / "index")
    return tmp_path / "index"


def test_scores_are_the_cosines_of_the_models_own_embeddings(index, model, photos):
    opened, loaded = unireid.search.open_index(index), unireid.load(model)
    by_text, by_photo = opened.search(text="a red coat"), opened.search(image=photos / "b.JPG", top=3)
    expected = loaded.embed_images(by_text["path"], "t2i") @ loaded.embed_texts(["a red coat"])[0]
    assert by_text["score"].to_numpy() == pytest.approx(expected, abs=1e-5)
    assert by_text["rank"].tolist() == [1, 2, 3, 4] and by_text["score"].is_monotonic_decreasing
    assert len(by_photo) == 3 and by_photo.loc[0, ["file", "score"]].tolist() == ["b.JPG", pytest.approx(1)]


def test_hidden_files_are_ignored_and_broken_ones_named(model, photos, tmp_path, capsys):
    put_pictures(photos, ".hidden.png", "._a.png", ".trash/c.png")
    (photos / "notes.txt").write_text("no picture")
    (photos / "empty.jpg").touch()
    (photos / "cut.png").write_bytes((photos / "a.png").read_bytes()[:100])
    Image.open(photos / "a.png").save(photos / "cut.avif")
    head, mark, body = (photos / "cut.avif").read_bytes().partition(b"mdat")
    (photos / "cut.avif").write_bytes(head + mark + bytes(len(body)))
    (photos / "gone.png").symlink_to("nowhere.png")
    (photos / "day (2)/loop").symlink_to(photos)
    assert main(["index", str(model), str(photos), "--out", str(tmp_path / "index")]) == 0
    printed = capsys.readouterr()
    assert "Indexed 4 pictures" in printed.out and "skipped 4" in printed.out and "100%" in printed.err
    assert all(name in printed.err for name in ("empty.jpg", "cut.png", "cut.avif", "gone.png"))
    found = search.open_index(tmp_path / "index").search(image=photos / "day (2)/deep/d.jpeg")
    assert found["file"][0] == "day (2)/deep/d.jpeg" and len(found) == 4


@pytest.mark.slow
def test_the_command_gives_a_table_json_and_a_sheet(model, photos, tmp_path, capsys):
    warnings.simplefilter("always", UserWarning)
    odd = ["line\nbreak\x1b[2J.png", *([os.fsdecode(b"caf\xe9.png")] if sys.platform == "linux" else [])]
    put_pictures(photos, f"{HOSTILE}.png", *odd)
    index, sheet = str(tmp_path / "index"), tmp_path / "new/sheet.png"
    assert main(["index", str(model), str(photos), "--out", index]) == 0
    assert "simulated people" in capsys.readouterr().err
    assert main(["search", index, "--text", HOSTILE, "--json", "--sheet", str(sheet)]) == 0
    printed = capsys.readouterr()
    rows = json.loads(printed.out)
    assert {f"{HOSTILE}.png", *odd} < {row["file"] for row in rows} and "simulated people" in printed.err
    assert Image.open(sheet).width > 400
    assert main(["search", index, "--image", str(photos / "a.png"), "--top", "99"]) == 0
    table = capsys.readouterr().out
    assert len(table.splitlines()) == 1 + len(rows) and "\x1b" not in table
    figure = views.contact_sheet(search.open_index(index).search("a coat"), HOSTILE)
    assert figure.axes[0].get_title() == HOSTILE


@pytest.mark.parametrize("step", ["index.embed_folder", "store.flush", "store.write_json"])
def test_an_interruption_leaves_the_earlier_index_whole(index, model, photos, monkeypatch, step):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    before = search.open_index(index).search("a coat")
    put_pictures(photos, "new.png")
    with monkeypatch.context() as patch:
        patch.setattr(f"unireid.search.{step}", interrupted)
        assert main(["index", str(model), str(photos), "--out", str(index)]) == 130
    assert search.open_index(index).search("a coat").equals(before)
    assert len(search.build_index(model, photos, index).files) == 5
    assert len(list(index.glob("*.safetensors"))) == 1


def test_an_index_knows_its_model(index, model, tmp_path):
    moved = model.rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"not at .*--model"):
        search.open_index(index)
    other = search.open_index(index, model=moved).model
    other.image.neck.weight.data += 1
    save(other, model)
    with pytest.raises(UserError, match="has changed"):
        search.open_index(index)


def test_an_index_takes_nothing_away_from_its_folder(model, photos):
    search.build_index(model, photos, photos)
    assert len(search.build_index(model, photos, photos).files) == 4
    (photos / "index.json").write_text('{"mine": 1}')
    with pytest.raises(UserError, match="not a unireid index"):
        search.build_index(model, photos, photos)
    assert (photos / "index.json").read_text() == '{"mine": 1}'


def test_a_model_without_text_answers_photos_only(shared_study, photos, tmp_path):
    model = shared_study.train(shared_study.dynamix()).folder / "model"
    index = search.build_index(model, photos, tmp_path / "index")
    assert index.search(image=photos / "a.png")["file"][0] == "a.png"
    with pytest.raises(UserError, match="photo queries only"):
        index.search("a coat")


def test_a_long_text_is_said_to_be_cut(index):
    with pytest.warns(UserWarning, match="first 75 tokens"):
        search.open_index(index).search("coat " * 76)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("search index --text=", "no words"),
        ("search index --text coat --top 0", "1 or more"),
        ("search index --image nowhere.png", "nowhere.png"),
        ("search index --text coat --sheet sheet.txt", ".png file"),
        ("search model --text coat", "holds no index"),
        ("index model nowhere --out new", "not a folder"),
        ("index model model --out new", "holds no images"),
        ("index index . --out new", "holds no model"),
        ("index model . --out index/index.json", "is a file"),
    ],
)
def test_a_mistake_gets_one_line(index, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(index.parent)
    capsys.readouterr()
    assert main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_damaged_or_newer_index_is_refused(index):
    next(index.glob("*.safetensors")).write_bytes(b"cut")
    with pytest.raises(UserError, match="damaged"):
        search.open_index(index)
    (index / "index.json").write_text('{"format": "index", "version": 99}')
    with pytest.raises(UserError, match="newer than"):
        search.open_index(index)


def test_a_folder_of_queries_and_a_least_score(index, photos, tmp_path, capsys):
    shutil.copytree(photos / "day (2)", queries := tmp_path / "queries")
    (queries / "broken.png").write_text("no picture")
    command = ["search", str(index), "--image", str(queries), "--top", "3"]
    assert main([*command, "--json"]) == 0
    printed = capsys.readouterr()
    rows = json.loads(printed.out)
    assert [row["query"] for row in rows] == ["Zoë é.webp"] * 3 + [
        "deep/d.jpeg"
    ] * 3 and "broken.png" in printed.err
    alone = search.open_index(index).search(image=queries / "deep/d.jpeg", top=3)
    assert [row["file"] for row in rows[3:]] == alone["file"].tolist()
    least = (1 + max(row["score"] for row in rows if row["rank"] > 1)) / 2
    assert main([*command, "--min-score", str(least), "--json"]) == 0
    assert [row["file"] for row in json.loads(capsys.readouterr().out)] == [
        f"day (2)/{row['query']}" for row in rows[::3]
    ]
    assert (
        main(
            ["search", str(index), "--text", "a coat", "--min-score", "1", "--sheet", str(tmp_path / "a.png")]
        )
        == 0
    )
    assert "No picture scores 1.0 or more" in capsys.readouterr().err
    assert main([*command, "--min-score", "80"]) == 1 and "from -1 to 1" in capsys.readouterr().err


def test_an_index_that_was_cut_short_is_replaced(index, model, photos):
    (index / "index.json").write_bytes((index / "index.json").read_bytes()[:50])
    search.build_index(model, photos, index)
    assert len(search.open_index(index).files) == 4


def test_an_index_moves_with_its_project_or_alone(index, tmp_path, tmp_path_factory):
    before = search.open_index(index).search("a coat")[["file", "score"]]
    alone = shutil.copytree(index, tmp_path_factory.mktemp("alone") / "index")
    assert search.open_index(alone).search("a coat")[["file", "score"]].equals(before)
    moved = tmp_path.rename(tmp_path_factory.mktemp("moved") / "project")
    assert search.open_index(moved / "index").search("a coat")[["file", "score"]].equals(before)


def test_frames_figures_and_system_folders_are_not_indexed(model, photos, tmp_path):
    put_pictures(photos, "@eaDir/a.png/SYNOPHOTO_THUMB_M.jpg", "#recycle/old.png")
    Image.new("RGB", (640, 360)).save(photos / "frame.jpg")
    (signed := PngInfo()).add_text("Software", "unireid")
    Image.new("RGB", (8, 16)).save(photos / "sheet.png", pnginfo=signed)
    with pytest.warns(UserWarning, match="Skipped"):
        index = search.build_index(model, photos, tmp_path / "index")
    assert len(index.files) == 4 and "give crops" in index.skipped[0] and "figure" in index.skipped[1]


def test_indexing_again_embeds_only_what_is_new_or_changed(index, model, photos, tmp_path):
    put_pictures(photos, "new.png", "other.png")
    (photos / "other.png").replace(photos / "a.png")
    (photos / "b.JPG").rename(photos / "renamed.jpg")
    (photos / "day (2)/deep/d.jpeg").unlink()
    grown, fresh = (search.build_index(model, photos, out) for out in (index, tmp_path / "fresh"))
    assert (grown.embedded, fresh.embedded) == (2, 4) and grown.files == fresh.files
    for task in fresh.vectors:
        assert search.open_index(index).vectors[task] == pytest.approx(fresh.vectors[task], abs=1e-5)


def test_another_models_vectors_are_not_reused(index, model, photos):
    other = unireid.load(model)
    other.image.neck.weight.data += 1
    save(other, model)
    assert search.build_index(model, photos, index).embedded == 4


def test_indexing_carries_on_after_an_interruption(model, photos, tmp_path, monkeypatch):
    def keep_and_stop(*given):
        store.keep_part(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setitem(folders.PART, "cpu", 3)
        patch.setattr("unireid.search.index.keep_part", keep_and_stop)
        search.build_index(model, photos, tmp_path / "index")
    index = search.build_index(model, photos, tmp_path / "index")
    assert index.embedded == 1 and not list(tmp_path.glob("index/.unfinished*"))
    expected = index.model.embed_images([photos / file for file in index.files])
    assert index.vectors["i2i"] == pytest.approx(expected, abs=1e-5)


def test_a_search_says_when_the_index_lacks_files(model, photos, tmp_path, recwarn):
    (photos / "broken.png").touch()
    index = search.build_index(model, photos, tmp_path / "index")
    index.search("a coat")
    assert not [each for each in recwarn if "lacks" in str(each.message)]
    put_pictures(photos, "day (2)/deep/late.png")
    with pytest.warns(UserWarning, match="index lacks.*: 1, such as day .2./deep/late.png"):
        index.search("a coat")
