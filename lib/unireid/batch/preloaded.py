"""What every notebook imports. The process from which kernels are forked imports this, and nothing runs."""

import numba

numba.config.THREADING_LAYER = "forksafe"  # UMAP starts numba's threads when it is imported.

import seaborn  # noqa: E402, F401
import torch._dynamo  # noqa: E402, F401  Every optimiser imports it.
import umap  # noqa: E402, F401

import unireid.study  # noqa: E402, F401
