"""Rows of integers as a NumPy structured array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.void]


def table(row_type: Any, rows: Any = ()) -> Table:
    """A structured array with `row_type`'s fields, from rows or from their flat values."""
    dtype = np.dtype([(name, np.int64) for name in row_type._fields])
    return np.array(rows, dtype=np.int64).reshape(-1).view(dtype)
