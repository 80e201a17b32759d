"""What an embedding keeps, and how pictures and captions lie in the space that they share."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist

from unireid.data.attributes import attributes
from unireid.data.catalog import Catalog
from unireid.models.model import ReidModel, Task
from unireid.utils.errors import UserError

PASSING = ("umbrella", "bag", "open jacket", "backpack", "handbag", "hat")  # what can come and go
MOST = 1200  # pictures for a probe, or captions for the geometry
FOLDS = 3
FEWEST = 2 * FOLDS  # pictures of a camera or a trait. Rarer values are left out.


def probes(models: Mapping[str, tuple[ReidModel, Task]], data: Catalog) -> pd.DataFrame:
    """What a linear classifier reads from each model's vectors for a task, in the largest test gallery."""
    benchmark = max(
        (data.benchmark("i2i", name) for name in data.roles.i2i), key=lambda each: len(each.gallery)
    )
    gallery = benchmark.gallery[benchmark.gallery["person"].isin(benchmark.query["person"])]
    pictures = gallery.sample(frac=1, random_state=0).groupby("person").head(8).sort_values("person")[:MOST]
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


def geometry(models: Mapping[str, ReidModel], data: Catalog) -> pd.DataFrame:
    """Of the validation captions and their pictures, in the space that text queries use."""
    if not (captioned := [each for each in data.benchmarks["val"] if each.task == "t2i"]):
        raise UserError("This needs validation people with captions: a `val` split.")
    pairs = max(captioned, key=lambda each: len(each.gallery)).query[:MOST]
    picture_of, paths = pd.factorize(pairs["path"])
    rows = {
        name: gap_and_spread(
            model.embed_images(paths, "t2i"), model.embed_texts(pairs["caption"]), picture_of
        )
        for name, model in models.items()
    }
    return pd.DataFrame(rows).T.rename_axis("arm")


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


def gap_and_spread(pictures: np.ndarray, captions: np.ndarray, picture_of: np.ndarray) -> dict[str, float]:
    """Of unit rows. The gap is Liang et al.'s (2022); the others are Wang and Isola's (2020)."""

    def uniformity(rows: np.ndarray) -> float:
        return float(np.log(np.exp(-2 * pdist(rows, "sqeuclidean")).mean()))

    return {
        "modality gap": float(np.linalg.norm(pictures.mean(axis=0) - captions.mean(axis=0))),
        "alignment": float(np.square(pictures[picture_of] - captions).sum(axis=1).mean()),
        "uniformity of pictures": uniformity(pictures),
        "uniformity of captions": uniformity(captions),
    }
