import hashlib

import numpy as np
import pandas as pd
import pytest

from unireid.data import read_dataset
from unireid.data.images import read_images
from unireid.data.simulation import DRAWING
from unireid.data.simulation.people import Look, describe, invent_person
from unireid.study.profiles import load_profile


@pytest.mark.slow
def test_the_world_depends_on_its_own_seed_alone(tmp_path):
    def drawn(world, folder):
        table = read_dataset(world.labels("sim_witness", tmp_path / folder))
        return table["captions"].tolist(), np.fromfile(table["path"][0], dtype=np.uint8).tolist()

    world = load_profile("smoke").world
    assert drawn(world, "a") == drawn(world, "b") != drawn(world.but(seed=1), "a")


def test_simulated_benchmarks_share_people(shared_study):
    assert (
        shared_study.data.overlaps()
        .query("a == 'sim_witness/train' and b == 'sim_plaza/test'")["people"]
        .item()
        > 0
    )


def test_captions_name_what_comes_and_goes_only_when_it_is_there():
    rng = np.random.default_rng(0)
    person = invent_person(rng)
    for umbrella in (True, False):
        captions = [describe(person, Look(False, umbrella, False), 0.6, rng) for _ in range(50)]
        share = np.mean(["umbrella" in caption for caption in captions])
        assert 0.5 < share < 1 if umbrella else share == 0
        assert len(set(captions)) > 40


def test_change_moves_what_comes_and_goes_and_nothing_else(shared_study, tmp_path):
    worlds = (shared_study.profile.world.but(change=change) for change in (0, 1))
    still, lively = (pd.read_csv(world.labels("sim_mix", tmp_path)).groupby("identity") for world in worlds)
    assert still["bag"].nunique().max() == 1 and lively["bag"].nunique().max() == 2
    assert all(
        still[name].agg(list).equals(lively[name].agg(list)) for name in ("top colour", "split", "camera")
    )


def test_a_change_to_the_simulator_raises_its_number(shared_study):
    labels = shared_study.profile.world.labels("sim_witness", shared_study.data.folder)
    text = hashlib.sha256(labels.read_text().encode()).hexdigest()[:12]
    light = read_images(pd.read_csv(labels)["path"].map(labels.with_name).tolist(), (32, 16)).float().mean()
    assert (DRAWING, text, float(light)) == (2, "2bc048b42d21", pytest.approx(106.19, abs=0.05))
