"""A profile: the data, the models and the schedules of a study."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from unireid.data.roles import Roles
from unireid.data.simulation import World
from unireid.models.hub import key_of
from unireid.models.pretrained import PRETRAINED
from unireid.models.specs import ImageSpec
from unireid.training.arms import Stage1, Stage1Recipe, Stage2, Stage2Recipe
from unireid.training.batches import steps_per_epoch
from unireid.utils.digests import digest, path_digest
from unireid.utils.errors import UserError, require_size
from unireid.utils.files import PACKAGE
from unireid.utils.settings import SETTINGS_DEPTH, Settings, merged, parse_settings

BUILT_IN = PACKAGE / "profiles"


class Pace(Settings):
    """Seconds on some machine, for estimates. They are scaled to the machine at hand."""

    measured: bool = True  # False where the figures are a guess
    yardstick: PositiveFloat | None = None  # what `planning.yardstick` gave on that machine
    stage1_step: NonNegativeFloat = 1.0
    trained_step: NonNegativeFloat = 1.0  # of stage 2
    frozen_step: NonNegativeFloat = 0.3
    run: NonNegativeFloat = 0.0  # loading, saving and scoring captions
    photo_scores: NonNegativeFloat = 0.0  # for each new encoder
    imported: NonNegativeFloat = 0.0  # more for another's model, which may be larger than the profile's
    notebook: NonNegativeFloat = 0.0  # starting up and drawing figures

    def seconds(self, stage: Stage1 | Stage2, pairs: int) -> float:
        """To train one stage, on data that has so many captions."""
        if isinstance(stage, Stage1):
            return stage.epochs * stage.steps * self.stage1_step
        if stage.imported:
            return self.imported
        step = self.frozen_step if stage.can_cache else self.trained_step
        # A custom objective may do anything. Most do about half a step more.
        factor = 1.5 if stage.objective else 1
        return stage.epochs * steps_per_epoch(stage, pairs) * step * factor


class Checkpoint(Settings):
    file: Path  # saved by the official RDE or IRRA code
    target: str  # the data set that it was trained on
    size: tuple[PositiveInt, PositiveInt] | None = None


class Incidentals(Settings):
    """The part of a profile that has no bearing on any score."""

    name: Annotated[str, Field(pattern=r"^\w[\w. -]*$")]  # the study's folder
    about: str = ""
    searched: bool = False  # whether its settings are the winners of scripts/tune.py; verdicts say so if not
    pace: Pace = Pace()
    workers: NonNegativeInt = 0  # loader processes for each training process, as far as there are cores
    compile: bool = False  # torch.compile on the image encoders
    gradient_checkpointing: bool = False  # saves a transformer's memory, for a third more computing
    side_by_side: PositiveInt = 1  # runs that `unireid study` trains at once, at most
    run_gib: PositiveFloat = 2  # the memory that each of those needs
    every_gpu: bool = False  # a run on each of this machine's GPUs, or with too few runs each on all
    needs_gpu: bool = False  # `--device auto` never falls back on the CPU


class Profile(Incidentals):
    data: Roles
    world: World | None = None
    image: ImageSpec
    stage1_image: dict[str, Any] = {}  # changes to `image` where stage 1 trains it
    stage1: Stage1Recipe
    stage2: Stage2Recipe
    pretraining: dict[str, Any] = {}  # changes to `stage2` where it runs on the large captioned set
    unstarted_factor: PositiveInt = 1  # on the epochs of a stage 2 with no start; above 1, budgets differ
    joint_weight: PositiveFloat = 1.0  # on stage 2's losses, where both stages train at once
    map_checks: tuple[str, ...] = ()  # further targets, the first on stage 1's own cameras
    trial: bool = False  # It only tries the code, so notebooks cut their work short.
    left_out: tuple[str, ...] = ()  # arms that would take too long, by name; * stands for any letters
    checkpoints: dict[str, Checkpoint] = {}  # other people's models by arm
    zero_shot: tuple[Literal["own", "clip", "siglip"], ...] = ()  # "own" is the profile's own encoders

    @model_validator(mode="after")
    def _valid_changes(self) -> Self:
        self.image.but(**self.stage1_image)
        self.stage2.but(**self.pretraining)
        return self

    @property
    def fingerprint(self) -> str:
        """Changes with whatever can change a score, the data's content aside."""
        places = {"data": {"own": {"__all__": {"path"}}}, "checkpoints": {"__all__": {"file"}}}
        ignored: Any = dict.fromkeys([*Incidentals.model_fields, "stage1_image"], True) | places
        encoder = self.image.but(**self.stage1_image)
        files = [each.file.expanduser() for each in self.checkpoints.values()]
        return digest([key_of(self, ignored), key_of(encoder), list(map(path_digest, files))])


def load_profile(name_or_file: str | Path, overrides: Mapping[str, Any] | None = None) -> Profile:
    """`overrides` has dotted keys, as in `{"stage1.epochs": 2}`, or nested ones."""
    fields = _fields(str(name_or_file), Path.cwd(), ())
    profile = Profile.parse(fields, f"profile {name_or_file}")
    # Changes apply to the filled-in profile, so that one nested field can change and leave the others.
    fields = profile.model_dump()
    for key, value in (overrides or {}).items():
        for part in reversed(str(key).split(".", SETTINGS_DEPTH)):
            value = {part: value}
        fields = merged(fields, _with_encoders(value))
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
    fields = parse_settings(file.read_bytes(), str(file))
    if not isinstance(fields, dict):
        raise UserError(f"{file} must hold settings, such as 'extends: laptop'.")
    match fields:
        case {"data": {"own": dict(own)}}:
            fields["data"]["own"] = {name: _anchored(entry, file.parent) for name, entry in own.items()}
    base = _fields(str(fields.pop("extends")), file.parent, (*seen, file)) if "extends" in fields else {}
    return merged(base, {"name": file.stem, "about": "", **_with_encoders(fields)})


def _with_encoders(fields: dict[str, Any]) -> dict[str, Any]:
    """`image: siglip` or `text: clip` stands for every setting of that encoder, so none is inherited."""

    def written_out(key: str, value: Any) -> Any:
        if key in ("image", "text") and isinstance(value, str):
            if value.lower() not in PRETRAINED:
                raise UserError(f"`{key}` takes settings or one of {', '.join(PRETRAINED)}, not {value!r}.")
            return PRETRAINED[value.lower()].model_dump()[key]
        return _with_encoders(value) if key in ("stage1", "stage2") and isinstance(value, dict) else value

    return {key: written_out(key, value) for key, value in fields.items()}


def _anchored(entry: Any, folder: Path) -> Any:
    """An own set's path counts from the profile that names it."""
    entry = {"path": entry} if isinstance(entry, str) else entry
    if isinstance(entry, dict) and isinstance(path := entry.get("path"), str):
        return entry | {"path": folder / Path(path.replace("\\", "/")).expanduser()}
    return entry
