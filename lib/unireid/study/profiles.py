"""A profile: the data for each role, the model's size and the schedule."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from unireid.data.roles import Roles
from unireid.data.simulation.world import World
from unireid.errors import UserError
from unireid.files import PACKAGE
from unireid.limits import SETTINGS_DEPTH, parse_settings, require_size
from unireid.models.official import OFFICIAL_SIZE
from unireid.models.specs import ImageSpec
from unireid.settings import Settings, merged
from unireid.training.arms import Stage1Recipe, Stage2Recipe

BUILT_IN = PACKAGE / "profiles"


class Pace(Settings):
    """Seconds on some machine, for estimates. They are scaled to the machine at hand."""

    measured: bool = True  # False where the figures are a guess
    yardstick: PositiveFloat | None = None  # what `timing.yardstick` gave on that machine
    stage1_step: NonNegativeFloat = 1.0
    trained_step: NonNegativeFloat = 1.0  # of stage 2
    frozen_step: NonNegativeFloat = 0.3
    run: NonNegativeFloat = 0.0  # loading, saving and scoring captions
    photo_scores: NonNegativeFloat = 0.0  # for each new encoder
    notebook: NonNegativeFloat = 0.0  # starting up and drawing figures


class Checkpoint(Settings):
    file: Path  # saved by the official RDE or IRRA code
    target: str  # the data set that it was trained on
    size: tuple[PositiveInt, PositiveInt] = OFFICIAL_SIZE


class Profile(Settings):
    name: Annotated[str, Field(pattern=r"^\w[\w. -]*$")]  # the study's folder
    about: str = ""
    data: Roles
    world: World | None = None
    image: ImageSpec
    stage1_image: dict[str, Any] = {}  # changes to `image` where stage 1 trains it
    stage1: Stage1Recipe
    stage2: Stage2Recipe
    pretraining: dict[str, Any] = {}  # changes to `stage2` where it runs on the large captioned set
    unstarted_factor: PositiveInt = 1  # on the epochs of a stage 2 with no start; above 1, budgets differ
    joint_weight: PositiveFloat = 1.0  # on stage 2's losses, where both stages train at once
    searched: bool = False  # whether its settings are the winners of scripts/tune.py; verdicts say so if not
    checkpoints: dict[str, Checkpoint] = {}  # other people's models by arm, for notebook 01
    # These change how fast a run goes, and are no part of its hash.
    pace: Pace = Pace()
    workers: NonNegativeInt = 0  # loader processes for each training process, as far as there are cores
    compile: bool = False  # torch.compile on the image towers
    side_by_side: PositiveInt = 1  # runs that `unireid study` trains at once, at most
    every_gpu: bool = False  # train each run on all the GPUs of this machine

    @model_validator(mode="after")
    def _valid_changes(self) -> Self:
        self.image.but(**self.stage1_image)
        self.stage2.but(**self.pretraining)
        return self


def load_profile(name_or_file: str | Path, overrides: Mapping[str, Any] | None = None) -> Profile:
    """`overrides` has dotted keys, as in `{"stage1.epochs": 2}`, or nested ones."""
    fields = _fields(str(name_or_file), Path.cwd(), ())
    profile = Profile.parse(fields, f"profile {name_or_file}")
    # Changes apply to the filled-in profile, so that one nested field can change and leave the others.
    fields = profile.model_dump()
    for key, value in (overrides or {}).items():
        for part in reversed(str(key).split(".", SETTINGS_DEPTH)):
            value = {part: value}
        fields = merged(fields, value)
    return Profile.parse(fields, f"profile {profile.name}")


def _fields(name: str, beside: Path, seen: tuple[Path, ...]) -> dict[str, Any]:
    built_in = {file.stem: file for file in sorted(BUILT_IN.glob("*.yaml"))}
    file = built_in.get(name) or (beside / Path(name).expanduser()).resolve()
    if not file.is_file():
        raise UserError(f"There is no profile {name!r}. Give a YAML file, or one of: {', '.join(built_in)}.")
    if file in seen:
        raise UserError(f"The profile {file} extends itself.")
    if len(seen) > SETTINGS_DEPTH:
        raise UserError(f"{seen[0]} is past the limit of {SETTINGS_DEPTH} profiles that extend one another.")
    require_size(file, "profile")
    if not isinstance(fields := parse_settings(file.read_bytes(), str(file)), dict):
        raise UserError(f"{file} must hold settings, such as 'extends: laptop'.")
    if isinstance(data := fields.get("data"), dict) and isinstance(own := data.get("own"), dict):
        data["own"] = {name: _anchored(entry, file.parent) for name, entry in own.items()}
    base = _fields(str(fields.pop("extends")), file.parent, (*seen, file)) if "extends" in fields else {}
    return merged(base, {"name": file.stem, "about": "", **fields})


def _anchored(entry: Any, folder: Path) -> Any:
    """An own set's path counts from the profile that names it."""
    entry = {"path": entry} if isinstance(entry, str) else entry
    if isinstance(entry, dict) and isinstance(path := entry.get("path"), str):
        return entry | {"path": folder / Path(path.replace("\\", "/")).expanduser()}
    return entry
