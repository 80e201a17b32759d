"""One vision encoder for photo queries and text queries. docs/python.md shows the interface."""

import sys
from importlib import import_module
from traceback import walk_tb
from typing import Any

from unireid.utils.errors import UserError

__all__ = [
    "UserError",
    "assess",
    "data",
    "explore",
    "lab",
    "load",
    "losses",
    "metrics",
    "search",
    "study",
    "training",
    "views",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `unireid --help` does not wait for torch.
    if name == "load":
        return import_module("unireid.models.storage").load
    if name == "explore":
        return import_module("unireid.views.explorer.anything").explore
    if name in __all__:
        return import_module(f"unireid.{name}")
    raise AttributeError(f"module 'unireid' has no attribute {name!r}")


def _after_cell(result: Any) -> None:
    """A library whose import was stopped stays half loaded, and its later errors hide that cause."""
    for frame, _ in walk_tb(getattr(result and result.error_in_exec, "__traceback__", None)):
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__":
            print("If you stopped a cell while it was importing, restart the kernel.", file=sys.stderr)
            return


# The notebooks import unireid before any slow library, so that this is in place by then.
if sys.modules.get("IPython") and (_shell := sys.modules["IPython"].get_ipython()):
    _shell.events.register("post_run_cell", _after_cell)
