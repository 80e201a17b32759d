"""One loop, and the objectives that plug into it. Nothing here needs Jupyter or a display.

A step goes through arms.py, batches.py, stage1.py or stage2.py, the losses, and loop.py.
"""

from typing import Any

import torch

from unireid.data.catalog import Catalog
from unireid.models.model import ReidModel
from unireid.training.arms import Arm, Joint, Stage1, Stage2
from unireid.training.dynamix import DynaMixObjective
from unireid.training.joint import JointObjective, Rehearsal
from unireid.training.objective import Objective
from unireid.training.overrides import custom
from unireid.training.stage1 import Stage1Objective
from unireid.training.stage2 import Stage2Objective
from unireid.utils.errors import UserError

__all__ = ["Joint", "Rehearsal", "Stage1", "Stage1Objective", "Stage2", "Stage2Objective", "custom"]

OBJECTIVES: dict[str, Any] = {
    "ReText": Stage1Objective,
    "DynaMix": DynaMixObjective,
    "RDE": Stage2Objective,
    "joint": JointObjective,
}


def build_objective(arm: Arm, catalog: Catalog, start: ReidModel | None, device: torch.device) -> Objective:
    """`start` is the trained model of the run that `arm` starts from."""
    usual = OBJECTIVES[arm.method]
    kind, settings = (arm.objective.kind, arm.objective.settings) if arm.objective else (usual, ())
    if not issubclass(kind, usual):
        raise UserError(f"The objective {kind.__name__} must be a subclass of {usual.__name__} for this arm.")
    torch.manual_seed(arm.seed)
    objective = kind.build(arm, catalog, start).to(device)
    objective.setup(catalog, **dict(settings))
    return objective.to(device)
