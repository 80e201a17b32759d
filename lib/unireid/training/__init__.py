"""One loop, and the objectives that plug into it. Nothing here needs Jupyter or a display.

docs/method.md says which files to read first.
"""

import torch

from unireid.data.catalog import Catalog
from unireid.models.model import ReidModel
from unireid.training.arms import Arm, Joint, Stage1, Stage2
from unireid.training.checks import check_arm, custom, require_saved_whole
from unireid.training.dynamix import DynaMixObjective
from unireid.training.joint import JointObjective, Rehearsal
from unireid.training.objective import Objective
from unireid.training.stage1 import Stage1Objective
from unireid.training.stage2 import Stage2Objective
from unireid.utils.errors import require
from unireid.utils.precision import training_dtype

__all__ = [
    "Joint",
    "Rehearsal",
    "Stage1",
    "Stage1Objective",
    "Stage2",
    "Stage2Objective",
    "check_arm",
    "custom",
]

OBJECTIVES: dict = {
    "ReText": Stage1Objective,
    "DynaMix": DynaMixObjective,
    "RDE": Stage2Objective,
    "joint": JointObjective,
}


def build_objective(arm: Arm, catalog: Catalog, start: ReidModel | None, device: torch.device) -> Objective:
    """`start` is the trained model of the run that `arm` starts from."""
    kind = usual = OBJECTIVES[arm.method]
    settings = {}
    if arm.objective:
        kind = arm.objective.kind
        settings = dict(arm.objective.settings)
        require(
            issubclass(kind, usual),
            f"The objective {kind.__name__} must be a subclass of {usual.__name__} for this arm.",
        )
        # In fp16 the terms are scaled up before `backward`, which an override of it may not expect.
        is_plain = kind.backward is usual.backward and kind.total is usual.total
        if not is_plain and arm.precision == "auto" and training_dtype(device, "auto") == torch.half:
            arm = arm.but(precision="fp32")
    torch.manual_seed(arm.seed)
    objective = kind.build(arm, catalog, start).to(device)
    objective.setup(catalog, **settings)
    objective.to(device)
    if arm.objective:
        require_saved_whole(objective)
    return objective
