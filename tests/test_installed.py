"""The manual's commands and examples, run as they are written, but on `smoke`."""

import importlib
import os
import re
import runpy
import shlex
import subprocess
import sys

import nbformat
import pytest
import torch

from tests.helpers import ROOT
from tests.processes import forks, status_of
from unireid import cli, load
from unireid.study.profiles import load_profile

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text(encoding="utf-8"))


WITH_EXAMPLES = [page for page in sorted(PAGES) if page.name != "start.md" and blocks(page, "(?:sh|python)")]


def run_installed(words, folder):
    """`python -m WORDS` in this folder. Only other libraries are imported already."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "unireid"]:
        del sys.modules[name]
    sys.path.insert(0, site := os.environ["PYTHONPATH"])
    os.chdir(folder)
    sys.argv = words
    assert importlib.import_module("unireid").__file__.startswith(site)
    runpy.run_module(words[0], run_name="__main__")


def on_smoke(example):
    example = re.sub(r"unireid study(?! --profile)", "unireid study --profile demo", example)
    return re.sub(r"\bdemo\b", "smoke", example)


def words_of(line, folder):
    return [str(next(folder.glob(word))) if "*" in word else word for word in shlex.split(on_smoke(line))]


@pytest.fixture(scope="module")
def toured(tmp_path_factory):
    """A folder in which the first tour was taken, with unireid from a wheel and an edited notebook."""
    site, home = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("my folder")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", site, ROOT], check=True)
    environment = {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
    (tour,) = blocks(ROOT / "docs/start.md", "sh")
    for line in tour.splitlines():
        assert status_of(run_installed, words_of(line, home), home, environment=environment) == 0, line
        if line == "unireid notebooks":
            notebook = nbformat.read(file := next(home.glob("notebooks/00_*")), 4)
            notebook.cells.append(nbformat.v4.new_code_cell("open('edited', 'w').write(unireid.__file__)"))
            nbformat.write(notebook, file)
    return site, home


@forks
@pytest.mark.slow
def test_the_first_tour_works_from_a_wheel_with_an_edited_notebook(toured):
    site, home = toured
    assert len(list(site.glob("unireid/notebooks/*.ipynb"))) == len(list(ROOT.glob("notebooks/*.ipynb")))
    assert (home / "edited").read_text().startswith(str(site))
    assert all(
        (home / name).exists() for name in ("found.png", "tuned/model.json", "outputs/smoke/report.html")
    )


@forks
@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_a_pages_examples_run_after_the_tour(toured, page, monkeypatch, capsys):
    monkeypatch.chdir(home := toured[1])
    for line in "".join(blocks(page, "sh")).splitlines():
        assert cli.main(words_of(line, home)[1:]) == 0, line
    exec(on_smoke("\n".join(blocks(page, "python"))), {"__name__": "__main__"})
    assert capsys.readouterr().out
    if page.name == "python.md":
        assert "sigmoid - two_stage" in (home / "outputs/smoke/tables/scorecard.csv").read_text()
        table = (home / "outputs/smoke/tables/mine_claims.tex").read_text()
        assert all(part in table for part in ("{llll}", "Sigmoid beats TAL", r"\label{tab:mine-claims}"))
        assert type(load(home / "outputs/smoke/model_lora").text.trunk.window) is torch.nn.Linear


def test_every_profile_in_the_manual_is_valid(tmp_path):
    texts = [text for page in PAGES for text in blocks(page, "yaml")]
    for text in texts:
        (tmp_path / "mine.yaml").write_text(text)
        assert load_profile(tmp_path / "mine.yaml").name == "mine"
    assert texts


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
