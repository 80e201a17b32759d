"""A claim is a difference in mAP between arms. Its verdict follows from a paired interval."""

from collections.abc import Collection
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from pydantic import field_validator
from scipy.special import stdtr, stdtrit

from unireid.utils.settings import Settings

NEGLIGIBLE = 1.0  # mAP


class Difference(Settings):
    """The mean of the `better` arms less the mean of the `worse` ones."""

    better: tuple[str, ...]
    worse: tuple[str, ...]

    @field_validator("better", "worse", mode="before")
    @classmethod
    def _one_or_more(cls, arms: Any) -> Any:
        return (arms,) if isinstance(arms, str) else arms

    @property
    def weights(self) -> dict[str, float]:
        better = dict.fromkeys(self.better, 1 / len(self.better))
        return better | dict.fromkeys(self.worse, -1 / len(self.worse))

    def __str__(self) -> str:
        sides = (self.better, self.worse)
        return " - ".join(arms[0] if len(arms) == 1 else f"mean({', '.join(arms)})" for arms in sides)


class Claim(Difference):
    id: str
    claim: str
    task: Literal["i2i", "t2i", "both"]
    family: str = "own"  # the claims that are corrected together
    threshold: float = 0.0  # what the difference must exceed
    paper: str | None = None  # what to show in place of the difference in the paper's tables
    otherwise: Difference | None = None  # tested in its place if one of its own arms cannot run
    note: str = ""

    @property
    def tasks(self) -> list[str]:
        return ["i2i", "t2i"] if self.task == "both" else [self.task]

    def testable(self, not_run: Collection[str]) -> Difference | None:
        """Itself or its stand-in, whichever has all its arms."""
        for difference in (self, self.otherwise):
            if difference and difference.weights.keys().isdisjoint(not_run):
                return difference
        return None


class Interval(NamedTuple):
    """Student's 95% interval."""

    estimate: float
    error: float  # the standard error
    freedom: float = np.inf

    @property
    def low(self) -> float:
        return self.estimate - float(stdtrit(self.freedom, 0.975)) * self.error

    @property
    def high(self) -> float:
        return 2 * self.estimate - self.low

    def p_value(self, threshold: float) -> float:
        """Two-sided, so it is below 0.05 just where the interval leaves `threshold` out."""
        if not self.error:
            return float(self.estimate == threshold)
        return float(2 * stdtr(self.freedom, -abs(self.estimate - threshold) / self.error))

    def verdict(self, threshold: float = 0.0) -> str:
        if self.low > threshold:
            return "supported"
        if self.high < threshold:
            return "contradicted"
        if not threshold and max(-self.low, self.high) <= NEGLIGIBLE:
            return "no difference"
        return "inconclusive"

    def __str__(self) -> str:
        return f"{self.estimate:+.1f} [{self.low:+.1f}, {self.high:+.1f}]"


def paired_interval(differences: pd.DataFrame) -> Interval:
    """`differences` has the columns `seed, task, benchmark, person, queries` and `ap`, a difference of APs.

    The variance has two parts: which people were tested, and which seeds were trained.
    """
    seed, task, benchmark, person = (
        pd.factorize(differences[name])[0] for name in ("seed", "task", "benchmark", "person")
    )
    queries = differences["queries"].to_numpy(float)
    ap = differences["ap"].to_numpy(float)
    cell = task * (benchmark.max() + 1) + benchmark
    seeds = seed.max() + 1

    def total(values: np.ndarray, group: np.ndarray) -> np.ndarray:
        """For each row, the sum over its group."""
        return np.bincount(group, values)[group]

    # Each task counts the same, each benchmark within it, and each query within that.
    benchmarks = np.bincount(task[np.unique(cell, return_index=True)[1]])
    weight = queries / total(queries, cell * seeds + seed) / benchmarks[task] / len(benchmarks)
    by_seed = pd.Series(np.bincount(seed, weight * ap))
    surplus = weight * (ap - total(weight * ap, cell) / total(weight, cell))
    by_person = pd.Series(np.bincount(person, surplus) / seeds)  # Someone in two benchmarks is one draw.
    people = len(by_person)
    estimate = float(by_seed.mean())
    if people < 2:
        return Interval(estimate, np.inf)
    sources = [(people * by_person.var(), people - 1), (by_seed.var() / seeds, seeds - 1)]
    sources = [(part, freedom) for part, freedom in sources if part > 0]
    if not sources:
        return Interval(estimate, 0.0)
    variance = sum(part for part, _ in sources)
    freedom = variance**2 / sum(part**2 / freedom for part, freedom in sources)  # Welch and Satterthwaite
    return Interval(estimate, float(variance**0.5), float(freedom))


def holm(p: pd.Series, family: int) -> pd.Series:
    """Adjusted p-values: the smallest counts once for each claim of the family, the next once less, ..."""
    rising = p.sort_values()
    return (rising * (family - np.arange(len(p)))).cummax().clip(upper=1)
