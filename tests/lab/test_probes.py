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
    traits = pd.DataFrame(
        dict.fromkeys(DESCRIBED, "alike") | {"bag": np.where(bag, "yes", "no"), "person": person}
    )
    by_person, by_bag = rng.normal(size=(60, 30))[person], np.eye(2)[bag * 1] + rng.normal(0, 0.01, (240, 2))
    kept = [list(probes.what_is_kept(rows, traits).values()) for rows in (by_person, by_bag)]
    assert np.allclose(kept, [[100, 50], [50, 100]], atol=12)
    assert np.isnan(list(probes.what_is_kept(by_bag, traits[["person"]]).values())).all()
    assert np.isnan(probes.what_is_kept(by_person, traits.assign(bag=person % 2))["passing"])


def test_look_alikes_are_told_apart_among_themselves():
    person, description = pd.Series(list("aabbccdd")), np.array([0, 0, 0, 0, 1, 1, 2, 2])
    assert probes.look_alike_accuracy(np.eye(4).repeat(2, axis=0), person, description) == 100
    assert (
        probes.look_alike_accuracy(np.eye(3)[description], person, description) == 0
    )  # It knows only the words.


@pytest.mark.parametrize("task", ["i2i", "t2i"])
def test_a_sample_has_so_many_people_with_their_attributes(shared_study, task):
    images = probes.sample_of(shared_study.data, shared_study.data.benchmark(task), people=3)
    assert images["person"].nunique() == 3 and images["path"].is_unique
    assert images.groupby("person")["top colour"].nunique().tolist() == [1, 1, 1]
