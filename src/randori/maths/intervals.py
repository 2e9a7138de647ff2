"""95% intervals for a mean of episodes, and for an interquartile mean of runs.

Both reweight the samples at random, as the Bayesian bootstrap does (Rubin, 1981). Samples tend to
miss their distribution's tails, so each end of an interval also gives a share of the weight to one
extrapolated sample, at or beyond the extreme on its side (Gaffke, 2005). For wins and losses that
is Clopper and Pearson's exact interval. The same samples always give the same interval.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from randori.base.types import Array

Interval: TypeAlias = tuple[float, float]

# Fewer would too often all miss an outcome that comes one time in seven, or for runs one in four.
# A rarer one cannot move their interquartile mean.
MIN_SAMPLES, MIN_RUNS = 20, 10
_MIN_DRAWS, _MAX_DRAWS = 2000, 20_000  # More where they are cheap.
_MAX_WEIGHTS = 200_000  # Drawn at a time, to bound the memory.


def mean_interval(
    sums: Array, counts: Array | None = None, extra_weight: float = 1.0
) -> Interval | None:
    """The interval for the mean, or None if the samples are too few or all equal.

    Each of `sums` is one sample, or else the sum of `counts` that are not independent. The
    extrapolated sample counts as `extra_weight` of them.
    """
    sizes = np.ones(len(sums)) if counts is None else counts
    means = sums / sizes
    if len(means) < MIN_SAMPLES or are_equal(means):
        return None
    values, which = np.unique(means, return_inverse=True)
    alphas = np.append(np.bincount(which, sizes / sizes.max()), extra_weight)
    with_lowest, with_highest = (np.append(values, end) for end in _extrapolated_extremes(means))

    def bootstrap(generator: np.random.Generator, count: int) -> tuple[Array, Array]:
        weights = generator.dirichlet(alphas, count)
        return weights @ with_lowest, weights @ with_highest

    return _interval(bootstrap, len(alphas))


def difference_interval(differences: Array) -> Interval | None:
    """The interval for the mean of paired `differences`.

    Their tails are seldom as one-sided as a return's, so the extrapolated sample counts half, as in
    a mid-p interval.
    """
    return mean_interval(differences, extra_weight=0.5)


def score_interval(scores: Array) -> Interval:
    """The interval for the mean of any number of `scores`, each of which is from 0 to 1."""
    values, counts = np.unique(scores, return_counts=True)

    def bootstrap(generator: np.random.Generator, count: int) -> tuple[Array, Array]:
        weights = generator.dirichlet(np.append(counts, 1), count)
        return weights @ np.append(values, 0), weights @ np.append(values, 1)

    low, high = _interval(bootstrap, len(values) + 1)
    return low, min(high, 1.0)


def interquartile_mean(values: Array, weights: Array | None = None) -> Array:
    """The mean of the middle half along the last axis. A value at its edge counts in part.

    `weights` have the shape of `values`, and sum to 1 along that axis.
    """
    order = np.argsort(values)
    shares = np.full(values.shape, 1 / values.shape[-1]) if weights is None else weights
    edges = np.clip(np.take_along_axis(shares, order, -1).cumsum(-1), 0.25, 0.75)
    middle = 2 * np.diff(edges, prepend=0.25)
    return np.asarray((np.take_along_axis(values, order, -1) * middle).sum(-1))


def interquartile_interval(returns: Array) -> Interval | None:
    """The interval for the interquartile mean of the runs' means (Agarwal et al., 2021).

    `returns` is [run, episode], with the same episodes in each run, and both are reweighted. It is
    None if either are too few, or if all the returns are equal.
    """
    runs, episodes = returns.shape
    if runs < MIN_RUNS or episodes < MIN_SAMPLES or are_equal(returns):
        return None
    # Luck that all the runs share is in no run's difference from another.
    episode_means = returns.mean(axis=0)
    extremes = [
        returns.mean(axis=1) + end - episode_means.mean()
        for end in _extrapolated_extremes(episode_means)
    ]

    def bootstrap(generator: np.random.Generator, count: int) -> tuple[Array, Array]:
        episode_weights = generator.dirichlet(np.ones(episodes + 1), count)
        run_weights = generator.dirichlet(np.ones(runs + 1), count)
        ends = []
        for side, extreme in enumerate(extremes):
            means = episode_weights @ np.column_stack([returns, extreme]).T  # [draw, run]
            extrapolated = _extrapolated_extremes(means)[side]
            ends.append(interquartile_mean(np.column_stack([means, extrapolated]), run_weights))
        return ends[0], ends[1]

    return _interval(bootstrap, runs + episodes)


def are_equal(values: Array) -> bool:
    """Whether `values` differ by no more than rounding, and so say nothing of their spread."""
    return bool(np.ptp(values) <= 1e-12 * max(np.abs(values).max(), 1))


def _extrapolated_extremes(values: Array) -> tuple[Array, Array]:
    """Points as far beyond each extreme of the last axis as that is from its neighbour.

    A long tail has wide gaps. A bound, such as a win, is mostly reached twice, and then has none.
    """
    ordered = np.sort(values)
    return 2 * ordered[..., 0] - ordered[..., 1], 2 * ordered[..., -1] - ordered[..., -2]


def _interval(
    bootstrap: Callable[[np.random.Generator, int], tuple[Array, Array]], width: int
) -> Interval:
    """The percentile interval of `bootstrap`, each of whose draws takes `width` weights."""
    generator = np.random.default_rng(0)
    count = min(max(_MAX_WEIGHTS // width, 1), _MAX_DRAWS)
    draws = [bootstrap(generator, count) for _ in range(0, _MIN_DRAWS, count)]
    lows, highs = zip(*draws, strict=True)
    return float(np.percentile(lows, 2.5)), float(np.percentile(highs, 97.5))
