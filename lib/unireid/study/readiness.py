"""What would fail in every notebook is found once, before the first."""

import tempfile
from pathlib import Path

from unireid.data.faults import require_sound
from unireid.errors import UserError
from unireid.models.towers import ImageTower, TextTower
from unireid.study.bench import Bench
from unireid.training.arms import Arm, Stage2, imported_of, parts


def require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None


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
