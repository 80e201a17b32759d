"""Search a folder of person crops by description or by photo."""

from unireid.search.index import Index, build_index, open_index

__all__ = ["Index", "build_index", "open_index"]
