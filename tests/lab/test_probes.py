import numpy as np
import pandas as pd
import pytest

from unireid.data.simulation.people import DESCRIBED
from unireid.lab import probes


def test_a_probe_cannot_pass_by_knowing_the_person():
    rng = np.random.default_rng(0)
    person = pd.Series(np.arange(120).repeat(6))
    rows = rng.normal(size=(120, 200))[person] + 0.1 * rng.normal(size=(720, 200))
    assert probes.linear_probe(rows, person % 2, person) == pytest.approx(50, abs=15)
    rows[:, 0] += 20 * (person % 2)
    assert probes.linear_probe(rows, person % 2, person) > 90


def test_what_is_kept_follows_the_embedding():
    rng, person = np.random.default_rng(0), pd.Series(np.arange(60).repeat(4))
    bag = rng.random(240) < 0.5
    traits = pd.DataFrame(dict.fromkeys(DESCRIBED, "alike") | {"bag": np.where(bag, "yes", "no")})
    by_person, by_bag = rng.normal(size=(60, 30))[person], np.eye(2)[bag * 1] + rng.normal(0, 0.01, (240, 2))
    kept = [list(probes.what_is_kept(rows, person, traits).values()) for rows in (by_person, by_bag)]
    assert np.allclose(kept, [[100, 50], [50, 100]], atol=12)
    assert np.isnan(list(probes.what_is_kept(by_bag, person, traits[[]]).values())).all()
    assert np.isnan(probes.what_is_kept(by_person, person, traits.assign(bag=person % 2))["passing"])
