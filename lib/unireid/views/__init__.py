"""Figures. Each function returns a matplotlib figure, which `Study.show` displays and saves."""

from importlib import import_module
from typing import Any

_MODULES = {
    "charts": ["bars", "bars_both_ways", "during_stage2", "losses", "sweep", "tradeoff", "two_stages"],
    "toy": ["ToyControls", "toy_animation", "toys"],
    "conflict": [
        "cell_curves",
        "cosine_test",
        "drift",
        "drift_slider",
        "forgetting",
        "freezing_map",
        "frontier",
        "map_sliders",
    ],
    "pictures": ["contact_sheet", "disagreement", "people", "ranked"],
    "spaces": ["joint_umap", "pair_similarities", "photo_umap", "similarity_histograms"],
}
__all__ = [name for names in _MODULES.values() for name in names]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that training needs neither matplotlib nor Jupyter.
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
