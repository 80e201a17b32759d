"""One loop, and the two objectives that plug into it. Nothing here needs Jupyter or a display."""

from unireid.training.arms import Joint, Stage1, Stage2
from unireid.training.custom import custom
from unireid.training.rehearsal import Rehearsal
from unireid.training.stage1 import Stage1Objective
from unireid.training.stage2 import Stage2Objective

__all__ = ["Joint", "Rehearsal", "Stage1", "Stage1Objective", "Stage2", "Stage2Objective", "custom"]
