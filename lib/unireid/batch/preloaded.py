"""Only the process from which kernels are forked imports this. It imports what every notebook needs."""

import gc
from importlib import import_module

gc.disable()  # All that is imported stays, so there is no garbage to look for.
import_module("numba").config.THREADING_LAYER = "forksafe"  # UMAP starts numba's threads when it is imported.
for name in "unireid.batch.kernel", "unireid.study", "seaborn", "umap", "torch._dynamo":
    import_module(name)
gc.freeze()
gc.enable()
