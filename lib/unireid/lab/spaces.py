"""What an embedding keeps, and how pictures and captions lie in the space that they share."""

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GroupKFold, StratifiedKFold, cross_val_predict

FOLDS = 3
FEWEST = 2 * FOLDS  # pictures of a camera or a trait. Rarer values are left out.


def linear_probe(rows: np.ndarray, labels: pd.Series, person: pd.Series | None = None) -> tuple[float, float]:
    """Balanced accuracy and its chance level, in percent. With `person`, it is tested on other people."""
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


def geometry(pictures: np.ndarray, captions: np.ndarray, picture_of: np.ndarray) -> dict[str, float]:
    """Of unit rows. The gap is Liang et al.'s (2022); the others are Wang and Isola's (2020)."""

    def uniformity(rows: np.ndarray) -> float:
        return float(np.log(np.exp(-2 * pdist(rows, "sqeuclidean")).mean()))

    return {
        "modality gap": float(np.linalg.norm(pictures.mean(axis=0) - captions.mean(axis=0))),
        "alignment": float(np.square(pictures[picture_of] - captions).sum(axis=1).mean()),
        "uniformity of pictures": uniformity(pictures),
        "uniformity of captions": uniformity(captions),
    }
