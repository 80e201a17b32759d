import math
import re
from itertools import pairwise

import pytest
import torch

from tests.notebooks.cells import cells_of


@pytest.fixture
def marked(lesson, capsys):
    def said(number, answer):
        lesson["check"](number, lesson["Toy"](**answer) if isinstance(answer, dict) else answer)
        return capsys.readouterr().out

    return said


@pytest.mark.slow
def test_each_exercise_is_open_at_first_and_solved_by_its_solution(lesson, capsys):
    solved = 0
    for start, after in pairwise(cells_of("08")):
        if solution := re.search(r"(?s)<details>.*```python(.*?)```", after.source):
            exec(start.source, dict(lesson))
            assert "still open" in capsys.readouterr().out
            exec(f"{solution[1]}\n{start.source.splitlines()[-1]}", dict(lesson))
            solved += capsys.readouterr().out.endswith(": right.\n")
    assert solved == 5


@pytest.mark.parametrize(
    ("number", "answer", "fault"),
    [
        (1, torch.dot, "the dot product."),
        (1, torch.mul, "one number"),
        (1, lambda a: a, "raised TypeError"),
        (1, lambda a, b: math.nan, "You gave nan"),
        (2, {}, "cosine falls"),
        (2, {"caption_weight": 0}, "some weight"),
        (2, {"detail": 0, "identity_weight": math.inf}, "finite"),
        (2, 0.5, "Give a Toy"),
        (3, 1, "too low"),
        (3, 500, "too high"),
        *((3, weight, "finite weight") for weight in (math.inf, math.nan, 1e300, -5)),
        (4, lambda n: 1 / n, "the variance"),
        (4, lambda n: None, "`return`"),
        (5, torch.sub, "dot product with|does not oppose"),
        (5, lambda own, other: None, "`return`"),
        (5, lambda own, other: own if own @ other >= 0 else None, "`return`"),
    ],
)
@pytest.mark.slow
def test_a_wrong_answer_is_told_what_is_wrong(marked, number, answer, fault):
    assert re.search(f"not yet.*({fault})", marked(number, answer))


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
def test_any_right_answer_passes(marked, number, answer):
    assert marked(number, answer) == f"Exercise {number}: right.\n"
