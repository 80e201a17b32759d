import subprocess
import sys

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
import seaborn as sns
import torch
from matplotlib.figure import Figure
from torch.nn.functional import normalize

from unireid import views
from unireid.lab import sample_of
from unireid.views.layout import project
from unireid.views.style import save_figure


@pytest.fixture
def points():
    """Two models' layouts of ten people."""
    x, y = np.random.default_rng(0).random((2, 40))
    people = [f"$\\frac$ 红 {number}" for number in range(10)]
    table = pd.DataFrame({"person": people * 4, "x": x, "y": y, "modality": "image", "faithfulness": 0.5})
    return table.assign(model=["first"] * 20 + ["second"] * 20)


@pytest.mark.xdist_group("explorer")  # where UMAP is loaded already
@pytest.mark.parametrize("count", [1, 2, 3, 4, 20])
@pytest.mark.slow
def test_any_number_of_points_has_a_layout(count):
    places = project(normalize(torch.randn(count, 8, generator=torch.Generator().manual_seed(0))), "spectral")
    assert places.shape == (count, 2) and np.isfinite(places).all()
    assert len(np.unique(places, axis=0)) == count


@pytest.mark.xdist_group("explorer")
@pytest.mark.slow
def test_a_umap_comes_as_a_table_with_a_row_for_each_model_and_point(shared_study, two_stage):
    images = sample_of(shared_study.data, shared_study.data.benchmark("t2i"))
    models = {"before": shared_study.before_stage2(two_stage), "after": two_stage.model}
    table = views.umap_points(models, images, task="t2i")
    assert table.groupby(["model", "modality"]).size().tolist() == [len(images)] * 4
    assert table[["x", "y", "faithfulness"]].stack().between(0, 1).all() and table["umbrella"].notna().all()
    assert table.equals(views.umap_points(models, images, task="t2i"))


def test_a_umap_draws_every_point_on_the_given_axes_in_the_themes_colours(points, tmp_path):
    with mpl.rc_context():
        sns.set_theme(palette="dark")
        axes = Figure().subplots(1, 2)
        figure = views.umap(points, ax=axes)
    grey, coloured = axes[1].collections
    assert figure is axes[0].figure and [ax.get_title() for ax in axes] == ["first", "second"]
    assert (len(grey.get_offsets()), len(coloured.get_offsets())) == (6, 14)
    assert tuple(coloured.get_facecolors()[0, :3]) == sns.color_palette("dark")[0]
    assert points["person"][0] in [text.get_text() for text in axes[1].get_legend().get_texts()]
    save_figure(figure, tmp_path / "umap.png", "")


@pytest.mark.parametrize("values", [pd.NA, np.linspace(0, 1, 40)], ids=["unknown", "numbers"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_umap_takes_any_column_for_its_colour(points, values):
    for ax in views.umap(points.assign(camera=values), hue="camera").axes:
        assert sum(len(dots.get_offsets()) for dots in ax.collections) == 20


def test_captions_are_not_read_as_mathematics(shared_study, tmp_path):
    table = shared_study.data.training(["sim_witness"])
    ax = Figure().add_subplot()
    figure = views.people(table.assign(captions=[[r"$\frac$ <b>"]] * len(table)), ax=ax)
    save_figure(figure, tmp_path / "people.png", r"$\frac$")
    assert [text.get_text() for text in ax.texts] == [r"$\frac$ <b>"] * 6


@pytest.mark.parametrize("task", ["i2i", "t2i"])
def test_a_ranking_ticks_the_matches_that_the_protocol_counts(shared_study, two_stage, task):
    benchmark = shared_study.data.benchmark(task)
    signs = [text.get_text() for text in views.ranked(two_stage.model, benchmark, count=1).axes[0].texts]
    query = benchmark.query.sample(frac=1, random_state=0)[:1]
    embed = two_stage.model.embed_images if task == "i2i" else two_stage.model.embed_texts
    asked = embed(query["path" if task == "i2i" else "caption"])
    cosines = pd.Series(two_stage.model.embed_images(benchmark.gallery["path"], task) @ asked[0])
    best = cosines[~benchmark.ignored(query)].nlargest(10).index
    is_match = benchmark.gallery["person"].iloc[best] == query["person"].item()
    assert signs[-10:] == is_match.map({True: "✓", False: "✗"}).tolist()


@pytest.mark.slow
def test_tables_need_no_matplotlib():
    code = "import sys, unireid.views.display; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
