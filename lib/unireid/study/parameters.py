"""The parameters that every notebook has, as papermill or a person may spell them."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import unquote

import psutil
from pydantic import Field, NonNegativeInt, field_validator

from unireid.utils.errors import UserError
from unireid.utils.settings import Settings, parse_settings

NOTEBOOK_FILE = "JPY_SESSION_NAME"  # the variable by which Jupyter tells a kernel its notebook
PLAN_FILE = "UNIREID_PLAN"  # If this variable is set, a notebook only leaves its plan in the file it names.


class Parameters(Settings):
    profile: str | Path = "demo"
    seeds: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] = (0,)
    data_root: Path | None = None
    out: Path | None = None
    device: str = "auto"
    overrides: dict[str, Any] = {}
    plan_only: bool = False
    interactive: bool | None = None  # None gives widgets where a person runs the notebook

    @field_validator("seeds", mode="before")
    @classmethod
    def _some_seeds(cls, seeds: Any) -> Any:
        if isinstance(seeds, str):
            return seeds.strip("[]() ").replace(",", " ").split()
        return [seeds] if isinstance(seeds, int) else seeds

    @field_validator("overrides", mode="before")
    @classmethod
    def _a_mapping(cls, overrides: Any) -> Any:
        if isinstance(overrides, str):
            overrides = parse_value(overrides)
        return overrides or {}

    @field_validator("data_root", "out", mode="before")
    @classmethod
    def _a_folder(cls, folder: Any) -> Path | None:
        return Path(_decoded(folder)).expanduser().absolute() if folder else None

    @field_validator("profile", mode="before")
    @classmethod
    def _a_name_or_file(cls, profile: Any) -> str | Path:
        name = _decoded(profile)
        return name if name.isprintable() else Path(name)

    @classmethod
    def of_notebook(cls, namespace: Mapping[str, Any]) -> Self:
        """Refuses a parameter that no cell declares. papermill would only warn, and run the defaults."""
        declared = set(cls.model_fields)
        for cell in namespace.get("In", []):
            assigned = set(re.findall(r"(?m)^(\w+) *[:=]", cell))
            unknown = ", ".join(sorted(assigned - declared))
            if unknown and cell.startswith("# Parameters\n"):
                raise UserError(
                    f"There is no parameter {unknown}. Choose from: {', '.join(cls.model_fields)}."
                )
            declared |= assigned
        given = {name: namespace[name] for name in cls.model_fields if name in namespace}
        return cls.parse(given, "parameters")

    @property
    def out_folder(self) -> Path:
        """JupyterLab starts a kernel in `notebooks/`, and should share the runs that `make study` made."""
        here = Path.cwd()
        return self.out or (here.parent if here.name == "notebooks" else here) / "outputs"

    def for_papermill(self) -> dict[str, Any]:
        paths = {"profile": self.profile, "data_root": self.data_root, "out": self.out_folder}
        others = self.model_dump(mode="json", exclude=set(paths))
        return others | {name: path and _encoded(path) for name, path in paths.items()}


def parse_value(text: str) -> Any:
    return parse_settings(text, f"The value {text[:60]!r}, which should look like 3, true, tal or [96, 48],")


def notebook_number() -> str | None:
    """That in the file name of the running notebook. papermill has the file on its command line."""
    file = os.environ.get(NOTEBOOK_FILE, "")
    with suppress(psutil.Error):
        command = psutil.Process(os.getppid()).cmdline()
        if any(Path(word).stem == "papermill" for word in command):
            file = next((word for word in command if word.endswith(".ipynb")), file)
    number = re.match(r"(\d\d)_", Path(file).name)
    return number[1] if number else None


def _encoded(path: str | Path) -> str:
    """A notebook can hold only Unicode, so any other path goes as a `file:` address."""
    return str(path) if str(path).isprintable() else Path(path).absolute().as_uri()


def _decoded(path: Any) -> str:
    text = str(path)
    if text.startswith("file:///"):
        return unquote(text.removeprefix("file://"), errors="surrogateescape")
    return text
