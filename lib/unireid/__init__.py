"""One vision encoder for photo queries and text queries. docs/python.md shows the interface."""

from importlib import import_module
from typing import Any

from unireid.utils.errors import UserError

__all__ = ["UserError", "data", "lab", "load", "losses", "metrics", "search", "study", "training", "views"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `unireid --help` does not wait for torch.
    if name == "load":
        return import_module("unireid.models.storage").load
    if name in __all__:
        return import_module(f"unireid.{name}")
    raise AttributeError(f"module 'unireid' has no attribute {name!r}")
