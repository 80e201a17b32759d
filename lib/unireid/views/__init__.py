"""Figures. Each function returns a matplotlib figure, which `Study.show` displays and saves."""

from unireid.views.charts import bars, bars_both_ways, during_stage2, losses, tradeoff
from unireid.views.circle import ToyControls, toy_animation, toys
from unireid.views.conflict import conflict_along, conflict_by_layer, frontier
from unireid.views.pictures import contact_sheet, people, ranked
from unireid.views.similarity import pair_similarities, similarity_histograms
from unireid.views.spaces import joint_umap, photo_umap

__all__ = [
    "ToyControls",
    "bars",
    "bars_both_ways",
    "conflict_along",
    "conflict_by_layer",
    "contact_sheet",
    "during_stage2",
    "frontier",
    "joint_umap",
    "losses",
    "pair_similarities",
    "people",
    "photo_umap",
    "ranked",
    "similarity_histograms",
    "toy_animation",
    "toys",
    "tradeoff",
]
