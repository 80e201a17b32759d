import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from unireid.data.pictures import read_pictures
from unireid.data.simulation.captions import describe

from unireid import UserError
from unireid.data import read_dataset
from unireid.data.augment import ERASED, ImageAugmentation, draw
from unireid.data.sampling import BatchShape, PersonSampler
from unireid.data.simulation.people import Look, invent_person
from unireid.study import TARGET
from unireid.study.profiles import load_profile
from unireid.study.results import SAW_TARGET


def table_of(sizes):
    rows = [(f"p{who}", number % 4) for who, size in enumerate(sizes) for number in range(size)]
    return pd.DataFrame(rows, columns=["person", "camera"]).assign(dataset="set")


@given(st.integers(0, 999))
def test_batches_hold_distinct_people_across_cameras(seed):
    table = table_of([40, 4, 4, 4, 4, 4])
    batch = table.iloc[PersonSampler(table, BatchShape(size=16, per_person=4))(np.random.default_rng(seed))]
    assert batch.groupby("person")["camera"].nunique().tolist() == [4] * 4


def test_impossible_batches_are_refused():
    with pytest.raises(UserError, match="multiple of 4"):
        BatchShape.parse({"size": 6, "per_person": 4})
    with pytest.raises(UserError, match="needs 4 different people, but only 3"):
        PersonSampler(table_of([4, 4, 4]), BatchShape(size=16, per_person=4))


@given(st.integers(0, 999), st.integers(0, 12))
def test_augmentation_flips_and_crops_as_pillow_does(seed, shift):
    rng = np.random.default_rng(seed)
    pixels, draws = rng.integers(100, size=(1, 16, 8, 3), dtype=np.uint8), draw(1, rng)
    found = ImageAugmentation(shift=shift, erase=0.5)(pixels, draws)[0].permute(1, 2, 0).numpy()
    picture = Image.fromarray(pixels[0, :, ::-1] if draws[0, 0] < 0.5 else pixels[0])
    left, top = (draws[0, 3:5] * (2 * shift + 1)).astype(int) - shift
    expected = np.asarray(picture.crop((left, top, left + 8, top + 16)))
    is_erased = (found == ERASED).all(axis=2)
    assert (found == expected)[~is_erased].all() and (draws[0, 5] < 0.5 or not is_erased.any())


def test_a_tiny_picture_is_read_again_once_its_file_changes(tmp_path):
    for shade in (10, 200):
        Image.new("RGB", (8, 16), (shade,) * 3).save(tmp_path / "new.bmp")
        (tmp_path / "new.bmp").replace(tmp_path / "a.bmp")
        assert (read_pictures([tmp_path / "a.bmp"], (16, 8)) == shade).all()


def test_no_test_or_validation_person_is_trained_on(open_study, real_root, real_profile):
    study = open_study(profile=real_profile, data_root=real_root)
    arm = study.stage2(study.stage1())
    results, run = study.run({"ours": arm}), study.train(arm)
    market = {int(person.split("/")[1]) for person in run.trained_on["person"] if person.startswith("market")}
    assert market == {1, *range(4, 11)}
    assert study.data.removed()["people removed"].to_dict() == {"market1501": 2, "cuhk_pedes": 2}
    assert set(results.scores["marks"]) == {f"v15.09.15; subset; {SAW_TARGET}", f"subset; {SAW_TARGET}"}
    photo, text = (set(benchmark.query["person"]) for benchmark in study.data.benchmarks["val"])
    assert (photo, text) == ({"market1501/2"}, {"market1501/2", "cuhk01/6"})

    study.export(run)
    listed = pd.read_csv(study.folder / "model/trained_on.csv")
    assert listed.groupby(["stage", "dataset"]).size().tolist() == [6, 8, 6]
    assert all((real_root / example).is_file() for example in listed["example"])


def test_an_overlap_on_purpose_is_marked(open_study, real_root, real_profile):
    study = open_study(profile=real_profile, data_root=real_root, overrides={"data.official_stage2": True})
    arms = {
        "frozen": study.stage2(study.stage1()),
        "trained": study.stage2(study.stage1(), frozen=False),
        "kept": study.stage1(captioned=[TARGET], keep_shared=[TARGET]),
    }
    marked = study.run(arms).map.query("marks.str.contains('overlap: 2 people')")
    assert marked[["arm", "task"]].to_numpy().tolist() == [["trained", "i2i"], ["kept", "i2i"]]


def test_one_camera_is_explained_before_training(open_study, real_root, real_profile):
    for file in real_root.glob("Market*/bounding_box_test/*_c2s1*"):
        file.unlink()
    with pytest.raises(UserError, match="another camera"):
        open_study(profile=real_profile, data_root=real_root)


def test_a_query_without_a_match_is_counted_beside_the_score(open_study, real_root, real_profile):
    next(real_root.glob("Market*/bounding_box_test/0024_c2*")).unlink()
    study = open_study(profile=real_profile, data_root=real_root)
    assert "1 queries skipped" in study.run({"ours": study.stage1()}).map["marks"].iloc[0]


def test_missing_data_is_named_with_its_source_and_layout(open_study, real_root, real_profile):
    with pytest.raises(UserError, match=r"(?s)CUHK03.*Source: https.*Expected layout"):
        open_study(profile="laptop", data_root=real_root)
    study = open_study(
        profile=real_profile, data_root=real_root, overrides={"data.single_camera": ["luperson_nl"]}
    )
    results = study.run({"dynamix": study.dynamix(), "retext": study.stage1()})
    assert results.arms == ["retext"] and "LUPerson-NL" in results.not_run["dynamix"]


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
