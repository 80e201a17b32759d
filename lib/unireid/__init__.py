"""One vision encoder for photo queries and text queries.

The public surface is what `__all__` lists here and in `losses`, `metrics`, `data`, `lab`, `search`,
`study`, `training` and `views`. Everything else may change between releases.
"""

from importlib import import_module
from typing import Any

from unireid.errors import UserError

__all__ = ["UserError", "data", "load", "losses", "metrics", "search"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `unireid --help` does not wait for torch.
    if name == "load":
        return import_module("unireid.models.storage").load
    if name in __all__:
        return import_module(f"unireid.{name}")
    raise AttributeError(f"module 'unireid' has no attribute {name!r}")
