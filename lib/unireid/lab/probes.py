"""What an embedding keeps: cues that no caption names, and things that come and go."""

import numpy as np
import pandas as pd

from unireid.data.benchmarks import Benchmark
from unireid.data.simulation.people import DESCRIBED

PASSING = ("umbrella", "bag", "open jacket", "backpack", "handbag", "hat")  # what can come and go
MOST = 1200  # pictures for a probe
FOLDS = 3
FEWEST = 2 * FOLDS  # pictures of a trait. Rarer values are left out.


def what_is_kept(rows: np.ndarray, person: pd.Series, traits: pd.DataFrame) -> dict[str, float]:
    """Two accuracies in percent, with chance at 50. Each is NaN where `traits` lacks its labels."""
    # A label that is given once for a person, as Market-1501's are, would only measure identity.
    varying = [name for name in traits.filter(PASSING) if traits[name].groupby(person).nunique().max() > 1]
    passing = [linear_probe(rows, traits[name], person) for name in varying]
    is_described = set(DESCRIBED) <= set(traits)
    return {
        "unnamed": look_alike_accuracy(rows, person, descriptions(traits)) if is_described else np.nan,
        "passing": pd.Series(passing, dtype=float).mean(),
    }


def sample_of(benchmark: Benchmark) -> pd.DataFrame:
    """Up to eight gallery pictures of each person who is asked for."""
    gallery = benchmark.gallery[benchmark.gallery["person"].isin(benchmark.query["person"])]
    return gallery.sample(frac=1, random_state=0).groupby("person").head(8).sort_values("person")[:MOST]


def linear_probe(rows: np.ndarray, labels: pd.Series, person: pd.Series) -> float:
    """The balanced accuracy, in percent, of a linear classifier on other people than it was fitted to."""
    from sklearn.linear_model import RidgeClassifier  # slow to import
    from sklearn.model_selection import GroupKFold, cross_val_predict

    kept = (labels.map(labels.value_counts()) >= FEWEST).to_numpy(bool, na_value=False)
    codes, groups = pd.factorize(labels[kept])[0], pd.factorize(person[kept])[0]
    if len(set(codes)) < 2 or len(set(groups)) < FOLDS:
        return np.nan
    probe = RidgeClassifier(alpha=0.1, class_weight="balanced")
    is_right = cross_val_predict(probe, rows[kept], codes, groups=groups, cv=GroupKFold(FOLDS)) == codes
    return 100 * float(pd.Series(is_right).groupby(codes).mean().mean())


def descriptions(traits: pd.DataFrame) -> np.ndarray:
    """A number for each picture, equal where all the lasting traits that captions name are."""
    return traits.groupby(DESCRIBED).ngroup().to_numpy()


def look_alike_accuracy(rows: np.ndarray, person: pd.Series, description: np.ndarray) -> float:
    """How often, in percent, a picture is nearer to another of its person than to one of a look-alike."""
    is_same = (codes := pd.factorize(person)[0])[:, None] == codes
    partners = is_same & ~np.eye(len(rows), dtype=bool)
    rivals = ~is_same & (description[:, None] == description)
    shares = [
        (cosines[partner, None] > cosines[rival]).mean()
        for cosines, partner, rival in zip(rows @ rows.T, partners, rivals, strict=True)
        if partner.any() and rival.any()
    ]
    return 100 * float(np.mean(shares)) if shares else np.nan
