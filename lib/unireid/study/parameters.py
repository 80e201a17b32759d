"""The parameters that every notebook has, as papermill or a person may spell them."""

import ast
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, field_validator

from unireid.errors import UserError
from unireid.limits import parse_settings
from unireid.settings import Settings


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
        return (parse_value(overrides) if isinstance(overrides, str) else overrides) or {}

    @field_validator("data_root", "out", mode="before")
    @classmethod
    def _a_folder(cls, folder: Any) -> Path | None:
        return None if folder in (None, "") else Path(str(folder)).expanduser().absolute()

    @classmethod
    def of_notebook(cls, namespace: Mapping[str, Any]) -> Self:
        if unknown := _undeclared(namespace.get("In", [])):
            raise UserError(
                f"There is no parameter {', '.join(unknown)}. Choose from: {', '.join(cls.model_fields)}."
            )
        return cls.parse(
            {name: namespace[name] for name in cls.model_fields if name in namespace}, "parameters"
        )

    @property
    def out_folder(self) -> Path:
        """JupyterLab starts a kernel in `notebooks/`, and should share the runs that `make study` made."""
        here = Path.cwd()
        return self.out or (here.parent if here.name == "notebooks" else here) / "outputs"


def parse_value(text: str) -> Any:
    return parse_settings(text, f"The value {text[:60]!r}, which should look like 3, true, tal or [96, 48],")


def _undeclared(cells: list[str]) -> list[str]:
    """What papermill passed in that no earlier cell declares. It would only warn, and run the defaults."""
    declared = set(Parameters.model_fields)
    for cell in cells:
        stored = (node for node in ast.walk(_parsed(cell)) if isinstance(node, ast.Name))
        names = {node.id for node in stored if isinstance(node.ctx, ast.Store)}
        if cell.startswith("# Parameters\n"):
            return sorted(names - declared)
        declared |= names
    return []


def _parsed(cell: str) -> ast.Module:
    try:
        return ast.parse(cell)
    except SyntaxError:  # A live kernel remembers mistyped cells too.
        return ast.parse("")
