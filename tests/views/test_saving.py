"""Any text can be drawn, and a picture replaces only one of ours."""

import warnings

import pytest
from matplotlib.figure import Figure
from PIL import Image

from unireid import UserError
from unireid.cli import main
from unireid.search import build_index
from unireid.utils.files import atomic_write
from unireid.views.style import is_signed, plain_text, save_figure


def drawn(text, file):
    figure = Figure()
    with plain_text():
        axes = figure.add_subplot(title=text)
    with warnings.catch_warnings(action="error"):  # matplotlib warns of each glyph that it lacks.
        save_figure(figure, file, f"set name={text} " * 20)
    return axes.get_title()


@pytest.mark.parametrize(
    "text", [r"$\frac$ and $_^$", "红色的衬衫 紅色\u3000赤いシャツ 빨간 셔츠", "a\u00a0b"]
)
def test_text_is_drawn_as_it_is(text, tmp_path):
    assert drawn(text, tmp_path / "figure.png") == text
    with Image.open(tmp_path / "figure.png") as image:
        assert image.width < 900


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


def test_a_file_that_appears_meanwhile_stays(tmp_path):
    file = tmp_path / "sheet.png"
    with pytest.raises(UserError, match="not written by unireid"), atomic_write(file, is_signed) as draft:
        draft.write_text("ours")
        file.write_text("mine")
    assert file.read_text() == "mine"


def test_a_legend_stays_between_the_plot_and_a_long_source(tmp_path):
    figure = Figure(layout="constrained")
    axes = figure.add_subplot()
    axes.plot([0, 1], label="a line")
    legend, gaps = figure.legend(loc="outside lower center"), []

    def measure(event):
        box, source = legend.get_window_extent(), figure.texts[-1].get_window_extent()
        gaps[:] = axes.get_tightbbox().y0 - box.y1, box.y0 - source.y1

    figure.canvas.mpl_connect("draw_event", measure)
    save_figure(figure, tmp_path / "figure.png", "set name=value " * 20)
    assert min(gaps) > 0


@pytest.mark.parametrize(("suffix", "start"), [(".png", b"\x89PNG"), (".pdf", b"%PDF")])
def test_the_same_figure_gives_the_same_bytes_however_often_it_is_saved(tmp_path, suffix, start):
    def figure():
        drawn = Figure(layout="constrained")
        drawn.add_subplot(title="红 $x^2$").plot([0, 1], label="a line")
        drawn.legend(loc="outside lower center")
        return drawn

    first, saved = figure(), set()
    for each in (first, first, figure()):
        save_figure(each, file := tmp_path / f"figure{suffix}", "a source")
        saved.add(file.read_bytes())
    assert (
        len(saved) == 1 and file.read_bytes().startswith(start) and b"CreationDate" not in file.read_bytes()
    )
