"""Any text can be drawn, and a picture replaces only one of ours."""

import warnings

import pytest
from PIL import Image

from unireid import UserError, views
from unireid.cli import main
from unireid.lab import Toy
from unireid.search import build_index
from unireid.utils.files import atomic_write
from unireid.views.style import is_signed, panels, save_figure, styled


def drawn(text, file):
    with styled():
        figure, (axes,) = panels(1)
        axes.set_title(text)
    with warnings.catch_warnings(action="error"):  # matplotlib warns of each glyph that it lacks.
        save_figure(figure, file, f"set name={text} " * 20)
    return axes.get_title()


@pytest.mark.parametrize(
    "text", [r"$\frac$ and $_^$", "红色的衬衫 紅色\u3000赤いシャツ 빨간 셔츠", "a\u00a0b"]
)
def test_text_is_drawn_as_it_is(text, tmp_path):
    assert drawn(text, tmp_path / "figure.png") == text
    assert Image.open(tmp_path / "figure.png").width < 800


def test_control_codes_and_stray_bytes_are_spelt_out(tmp_path):
    assert drawn("caf\udce9\0\x1b\r\t", tmp_path / "figure.png") == r"caf\udce9\x00\x1b\r\t"


def test_a_sheet_replaces_only_a_picture_of_ours(two_stage, tmp_path, capsys):
    (photos := tmp_path / "photos").mkdir()
    Image.new("RGB", (8, 16)).save(photo := photos / "a.png")
    (notes := tmp_path / "notes.png").write_text("mine")
    build_index(two_stage.folder / "model", photos, index := tmp_path / "index")
    sheet = tmp_path / "sheet.png"
    for _ in range(2):
        assert main(["search", str(index), "--text", "$a$ 红", "--sheet", str(sheet)]) == 0
    for file, cause in [(photo, "not written by"), (notes, "not written by"), (sheet, "is the query")]:
        before = file.read_bytes()
        # The index does not exist, so the refusal comes before any work.
        assert main(["search", str(tmp_path / "none"), "--image", str(sheet), "--sheet", str(file)]) == 1
        assert cause in capsys.readouterr().err and file.read_bytes() == before


def test_an_animation_replaces_only_one_of_ours(tmp_path, monkeypatch):
    monkeypatch.setattr("unireid.views.toy.STEPS", 12)
    for _ in range(2):
        views.toy_animation(Toy(), tmp_path / "toy.gif")
    Image.new("RGB", (8, 16)).save(mine := tmp_path / "mine.gif")
    with pytest.raises(UserError, match="not written by unireid"):
        views.toy_animation(toy := Toy(), mine)
    assert Image.open(mine).size == (8, 16) and not toy.steps


def test_a_file_that_appears_meanwhile_stays(tmp_path):
    file = tmp_path / "sheet.png"
    with pytest.raises(UserError, match="not written by unireid"), atomic_write(file, is_signed) as draft:
        draft.write_text("ours")
        file.write_text("mine")
    assert file.read_text() == "mine"


def test_a_legend_stays_between_the_plot_and_a_long_source(tmp_path):
    figure, (axes,) = panels(1)
    axes.plot([0, 1], label="a line")
    legend, gaps = figure.legend(loc="outside lower center"), []

    def measure(event):
        box, source = legend.get_window_extent(), figure.texts[-1].get_window_extent()
        gaps[:] = axes.get_tightbbox().y0 - box.y1, box.y0 - source.y1

    figure.canvas.mpl_connect("draw_event", measure)
    save_figure(figure, tmp_path / "figure.png", "set name=value " * 20)
    assert min(gaps) > 0
