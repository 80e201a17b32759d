"""A study, opened: its profile, its data, its device and its folder."""

import json
from contextlib import suppress

import torch

from unireid.data.catalog import Catalog
from unireid.data.manifests import manifests
from unireid.data.table import fingerprint
from unireid.study.folder import StudyFolder
from unireid.study.parameters import Parameters
from unireid.study.profiles import load_profile
from unireid.study.runs import SCORING_CODE, TRAINING_CODE
from unireid.utils.devices import pick_device
from unireid.utils.digests import digest
from unireid.utils.errors import UserError, printable


class Workspace:
    def __init__(self, parameters: Parameters) -> None:
        profile = load_profile(parameters.profile, parameters.overrides)
        self.parameters = parameters
        self._keys: dict[str, str] = {}  # today's hash for each set of `--set` values
        self.folder = StudyFolder(parameters.out_folder / profile.name, self.context)
        self.data = Catalog(profile.data, parameters.data_root, profile.world, self.folder.path / "data")
        roles = self.data.roles
        self.profile = profile.model_copy(update={"data": roles})
        # A plan for a GPU can be made on a machine that has none.
        is_elsewhere = parameters.plan_only and parameters.device.startswith("cuda")
        self.device = torch.device("cuda") if is_elsewhere else pick_device(parameters.device)
        # The benchmarks say who is held out, so even an arm that is not trained needs them all.
        needed = roles.i2i + roles.t2i
        if not profile.checkpoints:
            needed += roles.multi_camera
        self.missing = self.data.missing(needed)
        if not parameters.plan_only:
            self._require_ready()
        if self.missing:  # Nothing can run yet, so a plan shows every arm, and all the data that they need.
            self.missing = self.data.missing(roles.names)

    def refresh(self) -> None:
        """Forgets whatever has changed on the disk since it was read."""
        self.data.refresh()
        self._keys.clear()

    def context(self) -> list[str]:
        """The `--set` values, and a hash of the code, the profile and the data. Only views depend on it."""
        overrides = json.dumps(self.parameters.overrides, default=str)
        if overrides not in self._keys:
            data = self.data
            training = [fingerprint(data.rows(name, "train")) for name in data.present(data.roles.names)]
            scored = [benchmark.fingerprint for split in data.benchmarks.values() for benchmark in split]
            self._keys[overrides] = digest(
                [TRAINING_CODE, SCORING_CODE, self.profile.fingerprint, training, scored]
            )
        return [overrides, self._keys[overrides]]

    def is_current(self, context: list[str]) -> bool:
        """Whether the same `--set` values would give that context today."""
        overrides, key = context
        if overrides != self.context()[0] and overrides not in self._keys:
            given = dict(self.parameters) | {"overrides": json.loads(overrides), "plan_only": True}
            with suppress(UserError):
                self._keys[overrides] = Workspace(Parameters.parse(given)).context()[1]
        return self._keys.get(overrides) == key

    @property
    def changes(self) -> list[str]:
        """How this study departs from its profile."""
        roles = self.profile.data
        changes = [f"set {key}={printable(str(value))}" for key, value in self.parameters.overrides.items()]
        for name in self.data.given.multi_camera:
            if name not in roles.multi_camera:
                changes.append(f"trained without {name}")
        for known in map(manifests().get, roles.captioned):
            if known and known.retext and not known.tracks_of:
                changes.append(f"{known.name} as the pretraining set")
        return changes

    @property
    def source(self) -> str:
        """Stands on every table and figure."""
        kinds = {"simulated" if self.data.is_simulated(name) else "real" for name in self.data.roles.names}
        return "; ".join([f"{self.profile.name} profile, {' and '.join(sorted(kinds))} data", *self.changes])

    @property
    def scope(self) -> str:
        """What this kind of study can show."""
        if self.profile.trial:
            return "This profile only tries the code, with a few steps. Its numbers mean nothing."
        if self.data.is_all_simulated:
            return "These people are simulated, so a verdict is no evidence about real ones."
        return "These are real people, so a verdict is evidence for these data sets and this model alone."

    def _require_ready(self) -> None:
        name = self.profile.name
        faults = []
        if self.missing:
            faults += [f"The {name} profile lacks data.", *self.missing.values()]
        if self.profile.needs_gpu and self.parameters.device == "auto" and self.device.type == "cpu":
            faults.append(f"The {name} profile needs a GPU, and there is none. To go on, give --device cpu.")
        if faults:
            raise UserError("\n".join(faults))
        for benchmark in self.data.benchmarks["test"]:
            benchmark.require_scorable()
