"""Arms name some data by its role. Here the profile fills in the data sets."""

from typing import Any

from unireid.data.roles import Roles
from unireid.training.arms import Arm, Joint, Stage1, Stage2, datasets_of, lineage, parts

TARGET = "<target>"  # each T2I benchmark in turn
LARGE = "<large>"  # the large captioned set


def datasets_behind(arm: Arm) -> set[str]:
    return {name for run in lineage(arm) for part in parts(run) for name in datasets_of(part)}


def filled_in(arm: Arm, roles: Roles) -> list[Arm]:
    """One arm for each target, if it names TARGET."""
    targets = roles.t2i if TARGET in datasets_behind(arm) else [TARGET]
    return [_replaced(arm, {TARGET: (target,), LARGE: roles.captioned}) for target in targets]


def _replaced(arm: Arm, meanings: dict[str, tuple[str, ...]]) -> Any:
    def names(given: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for one in given for name in meanings.get(one, (one,)))

    if isinstance(arm, Joint):
        return arm.but(first=_replaced(arm.first, meanings), second=_replaced(arm.second, meanings))
    if isinstance(arm, Stage1):
        fields = ("multi_camera", "captioned", "single_camera", "keep_shared")
        return arm.but(**{field: names(getattr(arm, field)) for field in fields})
    assert isinstance(arm, Stage2)
    start = arm.start and _replaced(arm.start, meanings)
    return arm.but(start=start, target="+".join(names(datasets_of(arm))), keep_shared=names(arm.keep_shared))
