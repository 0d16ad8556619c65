"""Imports numba.cuda so that it works with any NumPy."""

import numpy as np

# numba-cuda 0.30 needs this alias, which NumPy 2.5 dropped.
if not hasattr(np, "row_stack"):
    np.row_stack = lambda arrays: np.vstack(arrays)

from numba import cuda  # noqa: E402

__all__ = ["cuda"]
