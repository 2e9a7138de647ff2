"""The Nash equilibrium of a zero-sum matrix game."""

import numpy as np

from randori.base.errors import RandoriError
from randori.base.types import Array

_MIN_PROB = 1e-6  # Less is the solver's rounding.


def nash_mixture(payoffs: Array) -> Array:
    """The mixture [row] whose worst mean over the columns of `payoffs` [row, column] is best."""
    from scipy.optimize import linprog  # It takes half a second, and only a league needs it.

    rows, columns = payoffs.shape
    scaled = payoffs / (np.abs(payoffs).max() or 1)
    # The unknowns are the mixture, and the payoff that it guarantees.
    solution = linprog(
        c=np.append(np.zeros(rows), -1),
        A_ub=np.column_stack([-scaled.T, np.ones(columns)]),
        b_ub=np.zeros(columns),
        A_eq=[np.append(np.ones(rows), 0)],
        b_eq=[1],
        bounds=[(0, None)] * rows + [(None, None)],
    )
    if not solution.success:
        raise RandoriError(f"The Nash mixture could not be found: {solution.message}")
    probs = np.where(solution.x[:-1] > _MIN_PROB, solution.x[:-1], 0)
    return np.asarray(probs / probs.sum())
