import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unireid import UserError
from unireid.data.loader import Decoded
from unireid.data.sampling import BatchShape, PersonSampler, a_few_of_each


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


@given(st.lists(st.integers(0, 5), min_size=1), st.integers(1, 3))
def test_a_few_of_each_group(groups, most):
    group = np.array(groups)
    rows = a_few_of_each(group, most, np.random.default_rng(0))
    assert (
        len(set(rows)) == len(rows) and (np.bincount(group[rows]) == np.bincount(group).clip(max=most)).all()
    )


def test_a_worker_gets_handles_and_no_copies():
    table = pd.DataFrame({"person": np.arange(50_000) // 5, "camera": 0, "dataset": "set"})
    texts = Decoded(pd.Series([f"é{number}" for number in range(50_001)])[1:], np.array, keep=True)
    sent = ForkingPickler.dumps([PersonSampler(table, BatchShape(size=4, per_person=2)), texts])
    assert len(sent) < 10_000
    assert pickle.loads(sent)[1][np.array([0, 49_999])].tolist() == ["é1", "é50000"]
