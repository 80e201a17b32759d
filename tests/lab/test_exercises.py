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
    ("number", "answer", "fault"),
    [
        (1, torch.dot, "the dot product."),
        (1, torch.mul, "one number"),
        (1, lambda a: a, "raised TypeError"),
        (2, Toy(), "cosine falls"),
        (2, Toy(caption_weight=0), "some weight"),
        (3, 1, "too low"),
        (3, 500, "too high"),
        (4, lambda n: 1 / n, "the variance"),
        (5, torch.sub, "dot product with|does not oppose"),
    ],
)
@pytest.mark.slow
def test_a_wrong_answer_is_told_what_is_wrong(number, answer, fault, capsys):
    assert not check(number, answer) and re.search(f"not yet.*({fault})", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("number", "answer"),
    [
        (1, lambda a, b: a.div_(a.norm()) @ b.div_(b.norm())),
        (1, lambda a, b: torch.cosine_similarity(a[None], b[None]).numpy()),
        (4, lambda n: torch.tensor(n).rsqrt()),
        (5, lambda own, other: own.sub_(min(own @ other, 0) * other / (other @ other))),
        (5, lambda own, other: (own - min(own @ other.div_(other.norm()), 0) * other).tolist()),
    ],
)
def test_any_right_answer_passes(number, answer):
    assert check(number, answer)
