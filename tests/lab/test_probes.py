import numpy as np
import pandas as pd
import pytest

from unireid.lab import probes


def test_a_probe_cannot_pass_by_knowing_the_person():
    rng = np.random.default_rng(0)
    person = pd.Series(np.arange(120).repeat(6))
    rows = rng.normal(size=(120, 200))[person] + 0.1 * rng.normal(size=(720, 200))
    assert probes.linear_probe(rows, person)[0] > 95
    assert probes.linear_probe(rows, person % 2, person)[0] == pytest.approx(50, abs=15)
    rows[:, 0] += 20 * (person % 2)
    assert probes.linear_probe(rows, person % 2, person)[0] > 90


def test_the_geometry_of_four_points():
    pictures, captions = np.array([[1.0, 0], [-1, 0]]), np.array([[0.0, 1], [0, 1]])
    assert list(probes.gap_and_spread(pictures, captions, np.arange(2)).values()) == pytest.approx(
        [1, 2, -8, 0]
    )
