"""Writes arms from a profile. Nothing here trains."""

from pathlib import Path
from typing import Any

from unireid.models.official import official_spec
from unireid.models.pretrained import PRETRAINED
from unireid.models.specs import HeadSpec
from unireid.study.planning import LARGE, TARGET
from unireid.study.profiles import Profile
from unireid.training.arms import Joint, Stage1, Stage2
from unireid.utils.digests import file_digest


class Designs:
    profile: Profile

    def stage1(self, **changes: Any) -> Stage1:
        """ReText. Without a large captioned set, it takes the targets' training captions."""
        roles = self.profile.data
        data = {"multi_camera": roles.multi_camera, "captioned": roles.captioned or roles.t2i}
        image = self.profile.image.but(**self.profile.stage1_image)
        return Stage1.parse({**dict(self.profile.stage1), "image": image, **data}).but(**changes)

    def dynamix(self, **changes: Any) -> Stage1:
        """Stage 1 without text. If there is no single-camera set, it takes ReText's images."""
        images = self.profile.data.single_camera or self.stage1().captioned
        return self.stage1(captioned=(), single_camera=images).but(**changes)

    def stage2(self, start: Stage1 | Stage2 | None = None, target: str = TARGET, **changes: Any) -> Stage2:
        """RDE on each target in turn, or on the one that is named. It is frozen unless `frozen=False`."""
        profile = self.profile
        recipe = profile.stage2.but(**profile.pretraining) if target == LARGE else profile.stage2
        if not start:
            recipe = recipe.lengthened(profile.unstarted_factor)
        fields = dict(recipe) | {"image": (start or profile).image, "start": start, "target": target}
        if isinstance(start, Stage2):
            fields |= {"text": start.text, "heads": start.heads}
        if profile.data.official_stage2 and target in (TARGET, *profile.data.t2i):
            fields["keep_shared"] = (target,)
        return Stage2.parse(fields).but(**changes)

    def joint(self, first: Stage1, **changes: Any) -> Joint:
        """`first`, and the stage 2 that would have followed it, at once on one trained encoder."""
        changes = {"patch_dropout": first.patch_dropout} | changes
        second = self.stage2(first, frozen=False, **changes).but(start=None)
        return Joint(first=first, second=second, weight=self.profile.joint_weight)

    def imported(self, file: str | Path, target: str, size: tuple[int, int] | None = None) -> Stage2:
        """An official RDE or IRRA checkpoint, trained on the whole of `target`: an arm, or a start."""
        file = Path(file).expanduser().absolute()
        spec = official_spec(file, size)
        fields = {"image": spec.image, "text": spec.text, "heads": spec.heads, "frozen": False}
        source = {"file": file, "sha256": file_digest(file)}
        return Stage2.parse(fields | {"imported": source, "target": target, "keep_shared": [target]})

    def zero_shot(self) -> dict[str, Stage2]:
        """An arm for each of the profile's `zero_shot` models, which is scored with no training."""
        profile = self.profile
        arms = {}
        for name in profile.zero_shot:
            fields: dict[str, Any] = {"imported": {}, "target": "", "frozen": False}
            if name == "own":  # With the profile's blocks, it shares the feature cache.
                untrained = profile.image.but(steady=None)  # It is training that makes an encoder steady.
                fields |= profile.stage2.model_dump(include={"text", "image_blocks", "text_blocks"})
                fields |= {"image": untrained, "heads": HeadSpec(token_dim=0)}
            else:
                fields |= PRETRAINED[name].model_dump(exclude={"simulated"})
            arms[f"zero_shot_{name}".removesuffix("_own")] = Stage2.parse(fields)
        return arms
