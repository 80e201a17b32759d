"""Notebook 09 as a person uses it. Every caption and file name here holds markup."""

import re

import nbformat
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect

import unireid
from tests.helpers import HOSTILE
from tests.notebooks.cells import NOTEBOOKS, run_cells
from tests.views import jupyterlab_driver as lab
from unireid.views.explorer.plot import SCALE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("browser"),
    pytest.mark.skipif(not lab.CHROMIUM, reason="needs chromium on the PATH, or named by $CHROMIUM"),
]
# The places and colours that each plot has drawn.
DRAWN = """[...document.querySelectorAll(".unireid div")]
    .filter(div => div.api).map(div => div.api.get("points"))"""
DISTANCES = DRAWN.replace('"points"', '"cameraDistance"')
# Changes of colour and of model, faster than they can be drawn. The last is to colour by modality.
HURRY = """widget => {
    const [, colour, , model] = widget.querySelectorAll("select");
    for (const [select, index] of [[colour, 2], [model, 0], [colour, 0], [model, 1], [colour, 1]]) {
        select.selectedIndex = index;
        select.dispatchEvent(new Event("change", {bubbles: true}));
    }
}"""
expect.set_options(timeout=lab.PATIENCE)


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    with lab.serving(tmp_path_factory.mktemp("notebooks"), tmp_path_factory.mktemp("home")) as opened:
        yield opened


def test_the_explorer_in_jupyterlab(hostile_study, opened, tmp_path):
    study, given = hostile_study, hostile_study.parameters
    notebook = nbformat.read(NOTEBOOKS[9], 4)
    for name in ("profile", "data_root", "out", "device"):
        notebook.cells[1].source += f"\n{name} = {str(getattr(given, name))!r}"

    with opened(notebook, "explorer") as page:
        alerts = []
        page.on("dialog", lambda dialog: (alerts.append(dialog.message), dialog.dismiss()))
        lab.command(page, "notebook:run-all-cells")
        widget, still = page.locator(".unireid"), page.locator(".jp-RenderedImage img")
        expect(widget.get_by_text("this layout keeps")).to_have_count(2)
        expect(still).to_be_hidden()

        widget.get_by_label("Centre each modality").check()
        expect(widget.locator("canvas").first).to_be_visible()
        (browser := page.context.new_cdp_session(page)).send("Emulation.setCPUThrottlingRate", {"rate": 4})
        widget.evaluate(HURRY)
        expect(widget.locator(".key")).to_have_count(2)
        page.wait_for_function(f"{DRAWN}.every(points => points.every(point => point[2] == 1 - point[3]))")
        browser.send("Emulation.setCPUThrottlingRate", {"rate": 1})

        widget.get_by_role("button", name="Export Parquet").click()
        expect(widget.get_by_text(re.compile("Saved .*points.parquet"))).to_be_visible()
        point, canvas = (
            pd.read_parquet(study.folder / "points.parquet").iloc[2],
            widget.locator("canvas").first,
        )
        for _ in range(100):  # Nothing on the page tells when WebGL has drawn.
            page.wait_for_timeout(1000)
            pixel = pixel_of(canvas, float(point["x"]), float(point["y"]))
            page.mouse.move(pixel[0] + 1, pixel[1])
            page.mouse.move(*pixel)
            if widget.get_by_text(f"file: {point['file']}").count():
                break
        expect(widget.get_by_text(f"file: {point['file']}")).to_be_visible()
        page.mouse.click(*pixel)
        expect(widget.locator(".found.right")).to_have_count(2)

        # Zoomed far in, both plots come back for a query from the list.
        for side in widget.locator(".widget-vbox:has(canvas)").all():
            side.locator("canvas").first.hover()
            page.mouse.wheel(0, -600)
        page.wait_for_function(f"{DISTANCES}.every(distance => distance < 0.9)")
        widget.locator("select[size]").first.select_option(index=1)
        page.wait_for_function(f"{DISTANCES}.every(distance => distance == 1)")

        widget.get_by_title("Activate lasso selection").first.click()
        lasso_everything(page, canvas)
        expect(widget.get_by_text("18 points of 3 people")).to_be_visible()
        expect(widget.locator(".sheet img")).to_have_count(6)
        expect(widget.locator(".sheet .words").first).to_contain_text(HOSTILE)

        assert lab.evaluate(page, "len(explorer.selection)") == "18"

        # A lasso that closes exactly, on a point, is no click on that point.
        widget.locator("select[size]").first.select_option(index=1)
        expect(widget.locator(".sheet")).to_have_count(0)
        lasso_everything(page, canvas, start=[(float(point["x"]), float(point["y"]))])
        page.wait_for_timeout(1000)
        expect(widget.locator(".sheet")).to_be_visible(timeout=30_000)

        widget.locator("select[size]").first.select_option(index=0)
        expect(widget.locator(".found.right")).to_have_count(4)
        expect(widget.locator(".found.wrong")).to_have_count(8)

        text, gallery = f"a red coat {HOSTILE}", study.data.benchmark("t2i").gallery
        widget.get_by_placeholder("Describe someone").fill(text)
        page.keyboard.press("Enter")
        expect(widget.locator("mark").nth(2)).to_have_text("coat")
        model = unireid.load(study.train(study.stage2(study.stage1())).folder / "model")
        cosines = model.embed_images(gallery["path"], "t2i") @ model.embed_texts([text])[0]
        found = widget.locator(".ranking").first.locator(".found")
        expected = gallery["file"].iloc[(-cosines).argsort()].tolist()
        assert [tile.get_attribute("title") for tile in found.all()] == expected

        Image.open(gallery["path"].iloc[1]).resize((1450, 2900)).save(large := tmp_path / "large.bmp")
        assert large.stat().st_size > 12e6
        for photo, row in ((large, 1), (gallery["path"].iloc[4], 4)):
            with page.expect_file_chooser() as chooser:
                widget.get_by_role("button", name="Photo").click()
            chooser.value.set_files(photo)
            expect(widget.locator("mark")).to_have_count(0)
            expect(found.first).to_have_attribute("title", gallery["file"].iloc[row])
        expect(found.first).to_contain_text("1.00")

        page.set_viewport_size({"width": 1366, "height": 650})
        widget.evaluate("element => element.scrollIntoView()")
        for part in (widget.locator("select").first, widget.locator(".found").last):
            expect(part).to_be_in_viewport(ratio=0.99)

        # The arrow keys step through a list, and not to another cell.
        listing = widget.locator("select[size]").first
        listing.locator("option").first.click()
        for place in (1, 2):
            page.keyboard.press("ArrowDown")
            expect(listing).to_have_js_property("selectedIndex", place, timeout=30_000)
            caption = listing.locator("option").nth(place).inner_text()
            expect(widget.locator(".asked").first).to_contain_text(
                re.search(r"\d+\s(coats|hats)", caption)[1]
            )
        expect(listing).to_be_focused()

        assert not alerts and not page.locator("img[src=x], .unireid mjx-container").count()

        lab.command(page, "docmanager:save")
        page.wait_for_function("!window.jupyterapp.shell.currentWidget.context.model.dirty")
        page.evaluate("window.jupyterapp.serviceManager.sessions.shutdownAll()")
        page.reload()
        expect(still).to_be_visible()


def pixel_of(canvas, x, y):
    """The plot is a square in the middle of its canvas."""
    canvas.evaluate("element => element.scrollIntoView({block: 'center'})")
    box = canvas.bounding_box()
    side = box["height"] / (SCALE[1] - SCALE[0])
    return box["x"] + box["width"] / 2 + side * (x - 0.5), box["y"] + box["height"] / 2 - side * (y - 0.5)


def lasso_everything(page, canvas, start=()):
    places = [*start, (-0.1, -0.02), (-0.1, 1.02), (1.1, 1.02), (1.1, -0.02)]
    corners = [pixel_of(canvas, x, y) for x, y in places]
    page.mouse.move(*corners[0])
    page.mouse.down()
    for x, y in [*corners[1:], corners[0]]:
        for nudge in (-8, -4, 0):  # The lasso takes a point only after some time and some way.
            page.mouse.move(x + nudge, y)
            page.wait_for_timeout(100)
    page.mouse.up()


def test_the_labs_widgets_in_jupyterlab(opened, tmp_path):
    """The cells that need no training, and then made-up embeddings for the slider through training."""
    notebook = nbformat.read(NOTEBOOKS[8], 4)
    notebook.cells[1].source += f"\nprofile, out = 'smoke', {str(tmp_path)!r}"
    made_up = """probed = study.data.benchmark("i2i").gallery
moving = places = dict(enumerate(np.random.randn(2, len(probed), 2)))
parted = [0, 1]
unfrozen = study.stage2().but(epochs=1)"""
    parts = ["profile =", "from_notebook", "set_theme", "def on_circle", "class Toy", "def draw_toy("]
    parts += ["def toy_controls", "def draw_drift", "WORLDS =", "class World", "def descend", "def mean_ap"]
    parts += ["def linear_stage1", "def sweep", "cells =", "def plot_cell"]
    notebook.cells = [next(cell for cell in notebook.cells if part in cell.source) for part in parts]
    notebook.cells.insert(7, nbformat.v4.new_code_cell(made_up))

    lesson = run_cells("08", "def on_circle", "class Toy")

    with opened(notebook, "lab") as page:
        lab.command(page, "notebook:run-all-cells")
        toy = page.locator(".widget-interact", has_text="caption detail")
        play, stop = (toy.locator(".widget-play button").nth(number) for number in (0, 1))

        def shows(**settings):
            cosine = lesson["Toy"](**settings).readings()["cosine"]
            expect(toy).to_contain_text(f"Step 0. Cosine of the pulls: {cosine:+.2f}")

        def slide(name, share, widget=toy):
            track = widget.locator(".widget-slider", has_text=name).locator(".noUi-base")
            track.locator(".noUi-handle").hover()
            box = track.bounding_box()
            page.mouse.down()
            page.mouse.move(box["x"] + share * box["width"], box["y"], steps=5)
            page.mouse.up()

        for name in ("gap", "epoch"):
            sliders = page.locator(".widget-interact", has_text=name)
            first = sliders.locator("img").get_attribute("src")
            slide(name, 1.1, sliders)
            expect(sliders.locator("img")).not_to_have_attribute("src", first)

        shows()
        first = toy.locator("img").get_attribute("src")
        slide("caption loss", 0.5)
        shows(loss="TAL")
        slide("caption detail", -0.1)
        shows(loss="TAL", detail=0)
        slide("identity weight", -0.1)
        shows(identity_weight=0)
        slide("identity weight", 1.1)
        shows(loss="TAL", detail=0)
        slide("caption weight", -0.1)
        shows(caption_weight=0)
        assert toy.locator("img").get_attribute("src") != first

        toy.get_by_label("freeze the images").check()
        play.click()
        expect(toy).to_contain_text(re.compile(r"Step \d\d"))
        stop.click()
        shows(caption_weight=0)

        lab.evaluate(page, "(old := play).step")
        play.click()
        expect(toy).to_contain_text(re.compile(r"Step [1-9]"))
        page.evaluate("window.jupyterapp.shell.currentWidget.content.activeCellIndex = 6")
        lab.command(page, "notebook:run-cell")
        shows()
        page.wait_for_timeout(1000)  # for a step that was under way
        stopped_at = lab.evaluate(page, "old.value")
        page.wait_for_timeout(1000)
        assert lab.evaluate(page, "old.value") == stopped_at != "300"
