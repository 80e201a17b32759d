"""Figures that several notebooks or commands need."""

from importlib import import_module
from typing import Any

MODULES = {
    "contact_sheet": "pictures",
    "curves": "forgetting",
    "disagreement": "pictures",
    "people": "pictures",
    "ranked": "pictures",
    "umap": "spaces",
    "umap_points": "spaces",
}
__all__ = list(MODULES)


def __getattr__(name: str) -> Any:
    # Imported on first use, so that training needs neither matplotlib nor Jupyter.
    if name not in MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{MODULES[name]}"), name)
