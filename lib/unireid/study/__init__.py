"""From arms to verdicts: profiles, the run cache, one scheduler, scores, and `Study` in front of them."""

from unireid.evaluation import serving_costs
from unireid.finetune import finetune
from unireid.study import conflict, paper, tables
from unireid.study.notebook import Study
from unireid.study.planning import LARGE, TARGET, NotRun
from unireid.study.runs import Run
from unireid.study.verdicts import Claim, Difference

__all__ = [
    "LARGE",
    "TARGET",
    "Claim",
    "Difference",
    "NotRun",
    "Run",
    "Study",
    "conflict",
    "finetune",
    "paper",
    "serving_costs",
    "tables",
]
