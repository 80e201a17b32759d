"""What lets a reader run any cell again, at any time."""

import ast
import symtable
from collections import Counter

import pytest

from tests.notebooks.cells import NOTEBOOKS, code_of

NUMBERS = [file.name[:2] for file in NOTEBOOKS]


def names_in(table):
    """The notebook's variables that this code sets, and those that it reads."""
    symbols = [symbol for symbol in table.get_symbols() if symbol.is_global()]
    assigned = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    read = {symbol.get_name() for symbol in symbols if symbol.is_referenced()}
    return assigned, read.union(*(names_in(child)[1] for child in table.get_children()))


@pytest.mark.parametrize("number", NUMBERS)
def test_a_name_that_passes_between_cells_is_set_in_one(number):
    cells = [names_in(symtable.symtable(source, "cell", "exec")) for source in code_of(number)]
    setters = Counter(name for assigned, _ in cells for name in assigned)
    passed = {name for assigned, read in cells for name in read - assigned}
    assert {name for name in passed if setters[name] > 1} == set()


@pytest.mark.parametrize("number", NUMBERS)
def test_no_cell_adds_to_what_another_has_set(number):
    for source in code_of(number):
        nodes = list(ast.walk(ast.parse(source)))
        added_to = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
        added_to += [
            node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr == "append"
        ]
        plainly_set = {ast.unparse(node.targets[0]) for node in nodes if isinstance(node, ast.Assign)}
        assert {target.id for target in added_to if isinstance(target, ast.Name)} <= plainly_set


@pytest.mark.parametrize("number", NUMBERS[1:])
def test_the_explorer_has_a_name_by_which_to_ask_for_its_selection(number):
    assert code_of(number)[-1].startswith("explorer = study.explore(")
    assert code_of(number)[-1].endswith("\nexplorer")
