"""The explorer without a browser. No test rests on where UMAP puts a point."""

import base64
import html
import re
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.colors import to_rgb
from scipy.io import savemat
from torch.nn.functional import normalize

from tests.helpers import HOSTILE_NAME
from unireid import UserError
from unireid.data.attributes import attributes
from unireid.data.images import read_image, read_images
from unireid.data.market_attributes import FIELDS as MARKET_FIELDS
from unireid.evaluation import score
from unireid.study.explorable import saved_models
from unireid.views import layout
from unireid.views.explorer import embeddings, plot
from unireid.views.explorer.cards import selected_patches, selected_words

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("explorer")]


@pytest.fixture(scope="module")
def study(shared_study):
    first = shared_study.stage1()
    arms = {"ours": shared_study.stage2(first), "rde": shared_study.stage2(frozen=False)}
    shared_study.run(arms | {"photos_only": shared_study.dynamix()})
    return type(shared_study)("09", **dict(shared_study.parameters.but(interactive=True)))


@pytest.fixture
def controls(study):
    return study.explore(None, "ours", "rde")._controls


def choose(dropdown, start):
    dropdown.index = next(place for place, option in enumerate(dropdown.options) if option.startswith(start))


@pytest.mark.parametrize("task", ["i2i", "t2i"])
def test_aps_and_rankings_are_those_of_the_protocol(study, task):
    benchmark, controls = study.data.benchmark(task), study.explore(None, "ours", task=task)._controls
    space, other = controls.spaces
    scores, table = score(space.models[task], benchmark), space.points.table
    rankings = [space.rank(int(point)) for point in np.flatnonzero(table["role"] == "query")]
    assert np.nanmean(space.ap) == pytest.approx(scores["map"], abs=1e-3)
    assert 100 * np.mean([each.is_match[0] for each in rankings]) == pytest.approx(scores["rank1"])
    assert 100 * np.mean([each.first_match <= 5 for each in rankings]) == pytest.approx(scores["rank5"])
    assert all(0 not in space.rank(0).found and (np.diff(each.cosines) <= 0).all() for each in rankings)
    worst, _, most_changed = (listing.options[0][1] for listing in controls.lists)
    assert worst == np.nanargmin(space.ap) and most_changed == np.nanargmax(abs(space.ap - other.ap))


def test_a_typed_caption_and_a_sent_photo_rank_as_their_points_do(controls):
    space, table = controls.spaces[0], controls.spaces[0].points.table
    last = len(table) - 1
    typed = space.rank(table["caption"][last])
    assert typed.found.tolist() == space.rank(last).found.tolist() and np.isfinite(typed.xy).all()
    content = Path(table["path"][3]).read_bytes()
    assert space.rank(content).found[0] == 3
    controls._ask(content)
    assert "trained on simulated people" in controls.results.value
    controls._ask(b"no picture")
    assert "Cannot read the image" in controls.results.value


def test_a_selection_is_linked_and_outlasts_a_change_of_model(controls):
    controls.plots[1].selection = np.array([0, 1, 20], dtype=np.uint32)
    assert controls.plots[0].selection.tolist() == [0, 1, 20] and "3 points" in controls.results.value
    controls.models[1].value = "photos_only"
    assert controls.selected.tolist() == [0, 1, 20]
    assert np.flatnonzero(abs(controls.plots[1].points[:, 0]) <= 1).tolist() == list(range(12))
    controls.lists[0].index = 0
    assert (
        controls.results.value.count('class="found ') == 10 and "without captions" in controls.results.value
    )
    choose(controls.benchmarks, "all")
    assert not len(controls.selected) and controls.spaces[0].points.table["data set"].nunique() == 2
    for by in controls.colour.options:
        controls.colour.value = by
        colours, _ = plot.colouring(controls.spaces[0], by)
        assert plot.PALETTE[controls.plots[0].points[:, 2].astype(int)].tolist() == colours.tolist()
    assert {"camera", "modality", "data set", "umbrella", plot.AP} < set(controls.colour.options)


@pytest.mark.parametrize("fault", [UserError("A picture is broken."), KeyboardInterrupt()])
def test_after_a_failed_change_the_controls_name_what_is_shown(controls, monkeypatch, fault):
    monkeypatch.setattr(controls.cache, "spaces", mock.Mock(side_effect=fault))
    choose(controls.benchmarks, "all")
    assert controls.benchmarks.value == controls.spaces[0].points.benchmarks
    assert re.search("broken|Interrupted", controls.status.value)


def test_reopening_embeds_and_lays_out_nothing_but_a_damaged_cache_is_made_again(
    study, controls, monkeypatch
):
    with monkeypatch.context() as patch:
        for work in ("embed", "lay_out"):
            patch.setattr(embeddings, work, lambda *_: pytest.fail("It was computed again."))
        again = study.explore(None, "ours", "rde")._controls.spaces
    assert np.array_equal(again[1].xy, controls.spaces[1].xy)
    study.folder.joinpath("explorer").rename(study.folder / "kept")
    study.folder.joinpath("explorer").mkdir()
    for file in study.folder.glob("kept/*"):
        (study.folder / "explorer" / file.name).write_bytes(b"cut")
    remade = study.explore(None, "ours", "rde")._controls.spaces
    assert np.array_equal(remade[0].ap, again[0].ap, equal_nan=True)


def test_layouts_are_centred_aligned_and_extended_as_stated(controls, monkeypatch):
    given, space = [], controls.spaces[0]
    monkeypatch.setattr(layout, "project", lambda rows, start: given.append(rows) or rows[:, :2])
    rows, nowhere = space.vectors["t2i"], np.full_like(space.xy, np.nan)
    mirrored = 1 - layout.lay_out(rows, nowhere)["xy"].flip(1)
    assert torch.allclose(layout.lay_out(rows, mirrored.numpy())["xy"], mirrored, atol=1e-5)
    before = rows.clone()
    assert (
        embeddings.centre(rows, space.points.is_caption.copy()).mean(dim=0).norm()
        < 0.3 * rows.mean(dim=0).norm()
    )
    assert torch.equal(rows, before)
    monkeypatch.setattr(layout, "MOST", 20)
    assert layout.lay_out(rows, nowhere)["xy"].isfinite().all() and len(given[-1]) == 20


def test_faithfulness_is_one_for_a_true_layout_and_chance_for_a_random_one():
    rng = np.random.default_rng(0)
    circle = normalize(torch.tensor(rng.normal(size=(200, 2))))
    assert layout.faithfulness(circle, circle.numpy()) == 1
    assert layout.faithfulness(circle, rng.random((200, 2))) == pytest.approx(10 / 199, abs=0.02)


def test_the_marked_patches_and_words_are_those_that_the_heads_take(controls):
    model, path = controls.spaces[0].models["t2i"], controls.spaces[0].points.table["path"][0]
    size = model.spec.image.size
    cells, pixels = selected_patches(model, path), read_images([path], size)
    marked = model.image(pixels).tokens[0, cells.ravel()]
    assert cells.shape == (size[0] // 8, 1)
    assert torch.allclose(marked.sum(dim=0), model.image_tokens(pixels)[0, 1:].sum(dim=0), atol=1e-5)
    assert selected_words(model, "a red coat") == [("a", True), ("red", True), ("coat", True)]
    assert "".join(word for word, _ in selected_words(model, "红色 née")) == "红色née"
    text, tower = "a red coat and " * 30, model.text_tower
    features, is_kept = tower(tower.tokenizer([text])), [kept for _, kept in selected_words(model, text)]
    assert len(is_kept) == 75
    assert torch.allclose(features.tokens[0, 1:-1][is_kept].sum(0), features.top(22)[0].sum(0), atol=1e-5)


def test_a_photo_query_is_shown_as_it_is_and_only_a_texts_match_is_masked(controls):
    def brightness():
        content = re.search(r'class="query"><img src="[^,]*,([^"]*)', controls.results.value)[1]
        return read_image(BytesIO(base64.b64decode(content)), (128, 64)).mean()

    paths = controls.spaces[0].points.table["path"]
    for query in (3, Path(paths[3]).read_bytes()):
        controls._ask(query)
        assert brightness() == pytest.approx(read_image(paths[3], (128, 64)).mean(), abs=2)
    controls._ask("a red coat")
    first = controls.spaces[0].rank("a red coat").found[0]
    assert brightness() < 0.8 * read_image(paths[first], (128, 64)).mean()


def test_the_card_and_the_view_follow_every_change(controls, monkeypatch):
    def aps_on_card():
        return re.findall(r"(?:AP: | and )(\d+)(?= and|\s*<)", controls.card.value)

    reset = []
    monkeypatch.setattr(plot.Plot, "reset_view", lambda self: reset.append(controls.plots.index(self)))
    point = int(np.nanargmax(abs(controls.spaces[0].ap - controls.spaces[1].ap)))
    controls.plots[0].hovering = point
    ours, theirs = aps_on_card()
    controls.models[1].value = "ours"
    assert ours != theirs and aps_on_card() == [ours, ours] and reset == [0, 1]
    controls.plots[0].selection = np.array([0], dtype=np.uint32)  # The plot that was clicked stays as it is.
    assert not aps_on_card() and "role: gallery" in controls.card.value and reset[2:] == [1]
    controls.text.value = "a red coat"
    assert not controls.card.value and reset[3:] == [0, 1]
    controls.plots[0].hovering = 1
    choose(controls.benchmarks, "all")
    assert not controls.card.value and reset[5:] == [0, 1]


def test_a_contact_sheet_has_whole_names(controls):
    controls.plots[0].selection = np.arange(12, dtype=np.uint32)
    names = re.findall("<figcaption>(.*?)<", controls.results.value)
    assert names == sorted(controls.spaces[0].points.table["person"][:12])


@pytest.mark.parametrize("labels", [[str(camera) for camera in range(1, 41)], ["red", "black", "white"]])
def test_each_value_has_a_colour_of_its_own_that_shows_on_white(labels):
    space = SimpleNamespace(points=SimpleNamespace(table=pd.DataFrame({"camera": [*labels, None]})))
    colours, legend = plot.colouring(space, "camera")
    assert list(legend) == [*labels, "(none)"] and colours.tolist() == list(legend.values())
    assert colours.is_unique and colours.isin(plot.PALETTE).all()
    assert max(min(to_rgb(colour)) for colour in plot.PALETTE) < 0.8


def test_the_export_has_each_models_points(study, tmp_path):
    explorer = study.explore(None, "ours", "photos_only")
    explorer.export(tmp_path / "points.parquet")
    rows = pd.read_parquet(tmp_path / "points.parquet")
    assert rows.groupby("model").size().to_dict() == {"ours": 36, "photos_only": 12}
    first, model = rows.iloc[0], explorer._controls.spaces[0].models["t2i"]
    assert first["embedding"] == pytest.approx(model.embed_images([first["path"]], "t2i")[0], abs=1e-5)
    assert rows[["x", "y"]].stack().between(0, 1).all() and rows["ap"].count() == 24
    with pytest.raises(UserError, match="is a folder"):
        explorer.export(tmp_path)
    explorer.export(tmp_path / "points.parquet")  # Its own file may be replaced.


@pytest.mark.parametrize("write", [pd.DataFrame.to_parquet, pd.DataFrame.to_csv])
def test_an_export_never_replaces_a_users_table(study, write):
    explorer = study.explore(None, "ours")
    write(pd.DataFrame({"mine": [1]}), file := study.folder / "points.parquet")
    before = file.read_bytes()
    with pytest.raises(UserError, match="not written by unireid"):
        explorer.export(file)
    explorer._controls.save.click()
    explorer._controls.save.click()
    assert "points-3.parquet" in explorer._controls.status.value and file.read_bytes() == before
    for each in (study.folder / "points-2.parquet", study.folder / "points-3.parquet"):
        assert len(pd.read_parquet(each)) == 72
        each.unlink()


@pytest.mark.parametrize("way", ["all runs", "these arms"])
def test_a_composed_arm_has_its_own_encoder_for_each_task(trained_study, way):
    study = type(trained_study)("08", **dict(trained_study.parameters.but(interactive=True)))
    arms = {"frozen": study.stage2(study.stage1()), "unfrozen": study.stage2(study.stage1(), frozen=False)}
    study.run(arms, composed={"separate": ("frozen", "unfrozen")})
    controls = study.explore(arms if way == "these arms" else None, "separate")._controls
    choose(controls.benchmarks, "all")
    space, points = controls.spaces[0], controls.spaces[0].points
    assert space.name == "separate"
    for task, model in zip(("i2i", "t2i"), study.models(arms).values(), strict=True):
        assert space.vectors[task][0].numpy() == pytest.approx(
            model.embed_images(points.table["path"][0], task)[0], abs=1e-5
        )
        aps = space.ap[points.is_caption == (task == "t2i")]
        assert np.nanmean(aps) == pytest.approx(score(model, study.data.benchmark(task))["map"], abs=1e-3)
    assert space.rank(Path(points.table["path"][0]).read_bytes()).cosines[0] == pytest.approx(1, abs=1e-5)
    ranking = space.rank("a red coat")
    pictures = model.embed_images(points.table["path"][ranking.found], "t2i")
    assert ranking.cosines == pytest.approx(pictures @ model.embed_texts(["a red coat"])[0], abs=1e-5)


def test_models_go_by_their_arms_and_stale_ones_say_so(trained_study, open_study, two_stage, monkeypatch):
    trained_study.run({"ours": two_stage.arm})
    described = str(two_stage.start.arm)
    assert list(saved_models(trained_study.runs, "09", None)) == ["ours", described]
    with pytest.raises(UserError, match=r"There is no arm typo\. Choose from: ours"):
        trained_study.explore(None, "typo")
    for module in ("cache", "workspace"):
        monkeypatch.setattr(f"unireid.study.{module}.TRAINING_CODE", "edited")
    assert [label[-8:] for label in saved_models(open_study().runs, "09", None)] == [" (stale)"] * 2


def test_users_text_stays_text(hostile_study):
    controls = hostile_study.explore()._controls
    table = controls.spaces[0].points.table
    pages = []
    for point in (0, len(table) - 1):
        controls._ask(point)
        pages += [controls.card.value, controls.results.value]
    controls.plots[0].selection = np.arange(len(table), dtype=np.uint32)
    for page in [*pages, controls.results.value]:
        assert HOSTILE_NAME in html.unescape(page) and "<img src=x" not in page


def test_nobody_matches_a_distractor_and_markets_attributes_are_read(hostile_study):
    fields = {name: [1, 2] for name in [*MARKET_FIELDS, "upred", "downblue"]} | {"up": [2, 2]}
    splits = {"train": ["0001", "0002"], "test": ["0021", "0022"]}
    content = {split: fields | {"image_index": np.array(who, object)} for split, who in splits.items()}
    savemat(file := hostile_study.data.root / "market_attribute.mat", {"market_attribute": content})
    shown = hostile_study.explore(task="i2i")._controls.spaces[0]
    known = (
        shown.points.table.drop_duplicates("person").set_index("person")[["hair", "top colour"]].fillna("")
    )
    assert known.loc[["market1501/21", "market1501/22"]].to_numpy().tolist() == [
        ["short", ""],
        ["long", "red"],
    ]
    assert shown.rank(0).is_match is None
    file.write_text("cut")
    with pytest.raises(UserError, match="not Market-1501's attribute file"):
        attributes(hostile_study.data, "market1501", shown.points.table)


def test_with_no_finished_run_it_says_what_to_run(open_study, capsys):
    assert open_study().explore() is None
    assert re.search("unireid study --profile=smoke ", capsys.readouterr().out)
