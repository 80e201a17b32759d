"""What would fail in every notebook is found once, before the first."""

from unireid.data.faults import require_sound
from unireid.models.towers import ImageTower, TextTower
from unireid.study.bench import Bench
from unireid.training.arms import Arm, Stage2, imported_of, parts


def require_inputs(bench: Bench, to_train: list[Arm]) -> None:
    """Reads each of the user's own pictures, and gets any pretrained weights."""
    for name in bench.profile.data.own if to_train else ():
        require_sound(bench.data.dataset(name).table, name)
    stages = [part for arm in to_train if not imported_of(arm) for part in parts(arm)]
    for image in {part.image for part in stages if part.image.pretrained}:
        ImageTower(image)
    for text in {part.text for part in stages if isinstance(part, Stage2) or part.captioned}:
        if text.pretrained:
            TextTower(text, 1)
