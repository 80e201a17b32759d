"""Runs single cells of a notebook, so that what they define can be tested without a study."""

import ast

import nbformat

from tests.helpers import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("[0-9][0-9]_*.ipynb"))


def cells_of(number):
    return nbformat.read(NOTEBOOKS[int(number)], 4).cells


def code_of(number):
    return [cell.source for cell in cells_of(number) if cell.cell_type == "code"]


def run_cells(number, *snippets, **given):
    """The variables after the notebook's imports, and then the first cell that holds each snippet."""
    code = code_of(number)
    names = {"__name__": "__main__"}
    for statement in ast.parse("\n".join(code)).body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            exec(ast.unparse(statement), names)
    names |= given
    for snippet in snippets:
        exec(next(source for source in code if snippet in source), names)
    return names
