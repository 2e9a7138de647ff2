"""The Nash equilibrium of a zero-sum game that is given as a table."""

import numpy as np

from randori.base.errors import RandoriError
from randori.base.types import Array

_DUST = 1e-6


def nash_mixture(payoffs: Array) -> Array:
    """The mixture [row] whose worst mean over the columns of `payoffs` [row, column] is best."""
    from scipy.optimize import linprog  # It takes half a second, and only a league needs it.

    rows, columns = payoffs.shape
    scaled = payoffs / (np.abs(payoffs).max() or 1)
    # The unknowns are the mixture, and the mean that it makes sure of.
    found = linprog(
        c=np.append(np.zeros(rows), -1),
        A_ub=np.column_stack([-scaled.T, np.ones(columns)]),
        b_ub=np.zeros(columns),
        A_eq=[np.append(np.ones(rows), 0)],
        b_eq=[1],
        bounds=[(0, None)] * rows + [(None, None)],
    )
    if not found.success:
        raise RandoriError(f"The Nash mixture could not be found: {found.message}")
    shares = np.where(found.x[:-1] > _DUST, found.x[:-1], 0)
    return np.asarray(shares / shares.sum())
