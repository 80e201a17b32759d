import re
from itertools import pairwise

import nbformat
import pytest
import torch

from unireid.batch.notebooks import chosen_notebooks
from unireid.lab import Toy, check


@pytest.mark.slow
def test_each_exercise_is_open_at_first_and_solved_by_its_solution(capsys):
    cells, solved = nbformat.read(chosen_notebooks(["08"])[0], 4).cells, 0
    for start, after in pairwise(cells):
        if solution := re.search(r"(?s)<details>.*```python(.*?)```", after.source):
            names = {"check": check, "Toy": Toy}
            exec(start.source, names)
            assert "still open" in capsys.readouterr().out
            exec(f"{solution[1]}\n{start.source.splitlines()[-1]}", names)
            solved += "right" in capsys.readouterr().out
    assert solved == 5


@pytest.mark.parametrize(
    ("number", "answer"),
    [
        (1, torch.dot),
        (2, Toy()),
        (2, Toy(caption_weight=0)),
        (3, 1),
        (3, 500),
        (4, lambda n: 1 / n),
        (5, torch.sub),
    ],
)
@pytest.mark.slow
def test_a_wrong_answer_gets_a_hint(number, answer, capsys):
    assert not check(number, answer) and "not yet" in capsys.readouterr().out
