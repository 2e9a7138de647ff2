"""Settings that change as a run goes on."""

from collections.abc import Sequence

import numpy as np


def scheduled(points: Sequence[float], steps: int, span: int) -> float:
    """The value after `steps` steps.

    The points are spread evenly over `span` steps and joined by straight lines, and the last
    then holds. So one point is a constant.
    """
    return float(np.interp(steps, np.linspace(0, span, len(points)), points))
