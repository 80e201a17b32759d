"""From an arm to the data that it trains on and the objective that trains it."""

from typing import Any

import pandas as pd
import torch

from unireid.data.catalog import Catalog
from unireid.errors import UserError
from unireid.models.model import ReidModel
from unireid.models.specs import ModelSpec
from unireid.training.arms import Arm, Joint, Stage1, Stage2, datasets_of
from unireid.training.dynamix import DynaMixObjective
from unireid.training.joint import JointObjective
from unireid.training.objective import Objective
from unireid.training.stage1 import Stage1Objective
from unireid.training.stage2 import Stage2Objective


def training_table(part: Stage1 | Stage2, catalog: Catalog) -> pd.DataFrame:
    return catalog.training(dict.fromkeys(datasets_of(part)), part.keep_shared)


def build_objective(arm: Arm, catalog: Catalog, start: ReidModel | None, device: torch.device) -> Objective:
    """`start` is the trained model of the run that `arm` starts from."""
    if isinstance(arm, Joint):
        first = _stage1(arm.first, catalog)
        second = Stage2Objective(arm.second, training_table(arm.second, catalog), first.online, device)
        return JointObjective(first, second, arm.weight).to(device)
    if isinstance(arm, Stage1):
        objective = _stage1(arm, catalog)
    else:
        torch.manual_seed(arm.seed)
        objective = _kind(arm, Stage2Objective)(
            arm, training_table(arm, catalog), _inherited(arm, start), device
        )
    objective.setup(catalog, **dict(arm.objective.settings if arm.objective else ()))
    return objective.to(device)


def _stage1(arm: Stage1, catalog: Catalog) -> Stage1Objective:
    torch.manual_seed(arm.seed)
    multi_camera = catalog.training(arm.multi_camera, arm.keep_shared)
    if arm.single_camera:
        single_camera = catalog.training(arm.single_camera, arm.keep_shared)
        return _kind(arm, DynaMixObjective)(arm, multi_camera, single_camera)
    captioned = catalog.training(arm.captioned, arm.keep_shared) if arm.captioned else None
    return _kind(arm, Stage1Objective)(arm, multi_camera, captioned)


def _inherited(arm: Stage2, start: ReidModel | None) -> ReidModel | None:
    if start is None or isinstance(arm.start, Stage2):
        return start
    model = ReidModel(ModelSpec(image=arm.image, text=arm.text, heads=arm.heads), start.image)
    if arm.keep_text:
        model.text, model.projection = start.text, start.projection
    return model


def _kind(arm: Stage1 | Stage2, usual: type[Objective]) -> Any:
    kind = arm.objective.kind if arm.objective else usual
    if not issubclass(kind, usual):
        raise UserError(f"The objective {kind.__name__} must be a subclass of {usual.__name__} for this arm.")
    return kind
