"""What an embedding keeps: cues that no caption names, and things that come and go."""

import numpy as np
import pandas as pd

from unireid.data.attributes import attributes
from unireid.data.benchmarks import Benchmark
from unireid.data.catalog import Catalog
from unireid.data.simulation.people import DESCRIBED

CHANGEABLE = ("umbrella", "bag", "open jacket", "backpack", "handbag", "hat")  # what can come and go
FOLDS = 3
FEWEST = 2 * FOLDS  # images of a trait. Rarer values are left out.


def sample_of(catalog: Catalog, benchmark: Benchmark, people: int = 40) -> pd.DataFrame:
    """Up to eight images each of so many people who are asked for, with a column for each known attribute."""
    asked_for = benchmark.query["person"].drop_duplicates().sample(frac=1, random_state=0)[:people]
    images = benchmark.gallery
    if benchmark.task == "i2i":
        images = pd.concat([benchmark.query, images]).drop_duplicates("path")
    images = images[images["person"].isin(asked_for)].sample(frac=1, random_state=0)
    images = images.groupby("person").head(8).reset_index(drop=True)
    return images.join(attributes(catalog, benchmark.name, images))


def what_is_kept(embeddings: np.ndarray, images: pd.DataFrame) -> dict[str, float]:
    """Two accuracies in percent, with chance at 50. Each is NaN where `images` lacks its labels."""
    person = images["person"]
    unnamed = np.nan
    if set(DESCRIBED) <= set(images):
        unnamed = look_alike_accuracy(embeddings, person, descriptions(images))
    # A label that is given once for a person, as Market-1501's are, would only measure identity.
    varying = [name for name in images.filter(CHANGEABLE) if images[name].groupby(person).nunique().max() > 1]
    passing = [linear_probe(embeddings, images[name], person) for name in varying]
    return {"unnamed": unnamed, "passing": pd.Series(passing, dtype=float).mean()}


def linear_probe(embeddings: np.ndarray, labels: pd.Series, person: pd.Series) -> float:
    """The balanced accuracy, in percent, of a linear classifier on other people than it was fitted to."""
    from sklearn.linear_model import RidgeClassifier  # slow to import
    from sklearn.model_selection import GroupKFold, cross_val_predict

    is_common = (labels.map(labels.value_counts()) >= FEWEST).to_numpy(bool, na_value=False)
    classes = pd.factorize(labels[is_common])[0]
    groups = pd.factorize(person[is_common], sort=True)[0]
    if len(set(classes)) < 2 or len(set(groups)) < FOLDS:
        return np.nan
    probe = RidgeClassifier(alpha=0.1, class_weight="balanced")
    predicted = cross_val_predict(probe, embeddings[is_common], classes, groups=groups, cv=GroupKFold(FOLDS))
    return 100 * float(pd.Series(predicted == classes).groupby(classes).mean().mean())


def descriptions(images: pd.DataFrame) -> np.ndarray:
    """A number for each image, equal where all the lasting traits that captions name are."""
    return images.groupby(DESCRIBED).ngroup().to_numpy()


def look_alike_accuracy(embeddings: np.ndarray, person: pd.Series, description: np.ndarray) -> float:
    """How often, in percent, an image is nearer to another of its person than to one of a look-alike."""
    identity = pd.factorize(person)[0]
    is_same = identity[:, None] == identity
    positives = is_same & ~np.eye(len(embeddings), dtype=bool)
    look_alikes = ~is_same & (description[:, None] == description)
    shares = [
        (cosines[positive, None] > cosines[alike]).mean()
        for cosines, positive, alike in zip(embeddings @ embeddings.T, positives, look_alikes, strict=True)
        if positive.any() and alike.any()
    ]
    return 100 * float(np.mean(shares)) if shares else np.nan
