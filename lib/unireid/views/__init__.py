"""Figures that several notebooks or commands need. Each takes `ax`, and returns its matplotlib figure."""

from importlib import import_module
from typing import Any

__all__ = ["contact_sheet", "disagreement", "people", "ranked", "umap", "umap_points"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that training needs neither matplotlib nor Jupyter.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "spaces" if name.startswith("umap") else "pictures"
    return getattr(import_module(f"{__name__}.{module}"), name)
