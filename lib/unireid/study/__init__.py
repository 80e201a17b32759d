"""Profiles, runs and their cache, statistics, notebook execution and the report."""

from unireid.study import conflict, paper, tables
from unireid.study.exploring import Explorer
from unireid.study.finetuning import finetune
from unireid.study.notebook import NotRun, Study
from unireid.study.premises import premises
from unireid.study.roles import LARGE, TARGET
from unireid.study.serving import serving_costs
from unireid.study.verdicts import Claim, Difference

__all__ = [
    "LARGE",
    "TARGET",
    "Claim",
    "Difference",
    "Explorer",
    "NotRun",
    "Study",
    "conflict",
    "finetune",
    "paper",
    "premises",
    "serving_costs",
    "tables",
]
