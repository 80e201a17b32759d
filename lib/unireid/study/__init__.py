"""From arms to verdicts: profiles, the run cache, stored scores, and `Study` in front of them."""

from unireid.finetune import finetune
from unireid.study import paper
from unireid.study.notebook import Study
from unireid.study.planning import LARGE, TARGET, NotRun
from unireid.study.record import Record
from unireid.study.runs import Run
from unireid.study.statistics import Claim, Difference

__all__ = ["LARGE", "TARGET", "Claim", "Difference", "NotRun", "Record", "Run", "Study", "finetune", "paper"]
