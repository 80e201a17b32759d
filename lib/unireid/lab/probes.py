"""What an embedding keeps: who someone is, cues that no caption names, and things that come and go."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from unireid.data.attributes import attributes
from unireid.data.benchmarks import Benchmark
from unireid.data.catalog import Catalog
from unireid.data.simulation.people import DESCRIBED
from unireid.models.model import ReidModel, Task

PASSING = ("umbrella", "bag", "open jacket", "backpack", "handbag", "hat")  # what can come and go
MOST = 1200  # pictures for a probe
FOLDS = 3
FEWEST = 2 * FOLDS  # pictures of a camera or a trait. Rarer values are left out.


def probes(models: Mapping[str, tuple[ReidModel, Task]], data: Catalog) -> pd.DataFrame:
    """What a linear classifier reads from each model's vectors for a task, in the largest test gallery."""
    benchmark = max(data.benchmarks["test"], key=lambda each: (each.task == "i2i", len(each.gallery)))
    pictures = sample_of(benchmark)
    labels = pictures[["person", "camera"]].join(attributes(data, benchmark.name, pictures).filter(PASSING))
    rows = {}
    for name, (model, task) in models.items():
        vectors = model.embed_images(pictures["path"], task)
        found = {
            label: linear_probe(vectors, values, None if label == "person" else pictures["person"])
            for label, values in labels.items()
        }
        rows[name] = {label: accuracy for label, (accuracy, _) in found.items()}
    rows["chance"] = {label: chance for label, (_, chance) in found.items()}
    return pd.DataFrame(rows).T.dropna(axis=1).rename_axis("vectors")


def what_is_kept(rows: np.ndarray, person: pd.Series, traits: pd.DataFrame) -> dict[str, float]:
    """Two accuracies in percent, with chance at 50. Each is NaN where `traits` lacks its labels."""
    passing = [linear_probe(rows, traits[name], person)[0] for name in traits.filter(PASSING)]
    is_described = set(DESCRIBED) <= set(traits)
    return {
        "unnamed": look_alike_accuracy(rows, person, descriptions(traits)) if is_described else np.nan,
        "passing": pd.Series(passing, dtype=float).mean(),
    }


def sample_of(benchmark: Benchmark) -> pd.DataFrame:
    """Up to eight gallery pictures of each person who is asked for."""
    gallery = benchmark.gallery[benchmark.gallery["person"].isin(benchmark.query["person"])]
    return gallery.sample(frac=1, random_state=0).groupby("person").head(8).sort_values("person")[:MOST]


def linear_probe(rows: np.ndarray, labels: pd.Series, person: pd.Series | None = None) -> tuple[float, float]:
    """Balanced accuracy and its chance level, in percent. With `person`, it is tested on other people."""
    from sklearn.linear_model import RidgeClassifier  # slow to import
    from sklearn.model_selection import GroupKFold, StratifiedKFold, cross_val_predict

    kept = (labels.map(labels.value_counts()) >= (FOLDS if person is None else FEWEST)).to_numpy(
        bool, na_value=False
    )
    codes = pd.factorize(labels[kept])[0]
    groups = None if person is None else pd.factorize(person[kept])[0]
    if len(set(codes)) < 2 or (groups is not None and len(set(groups)) < FOLDS):
        return np.nan, np.nan
    folds = StratifiedKFold(FOLDS) if groups is None else GroupKFold(FOLDS)
    probe = RidgeClassifier(alpha=0.1, class_weight="balanced")
    is_right = cross_val_predict(probe, rows[kept], codes, groups=groups, cv=folds) == codes
    return 100 * float(pd.Series(is_right).groupby(codes).mean().mean()), 100 / len(set(codes))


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
