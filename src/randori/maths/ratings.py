"""Elo ratings by maximum likelihood (Bradley and Terry, 1952), with a draw as half a win."""

import math

import numpy as np

from randori.base.types import Array

_POINTS = 400 / math.log(10)  # Of Elo, for each unit of log-odds.
_Z95 = 1.959964
_MIN_SHARE = 1e-6  # Of the points. Less is rounding, or long forgotten, and counts as none.


def elo(*, first: Array, second: Array, games: Array, points: Array) -> tuple[Array, Array]:
    """Ratings [player] whose mean is 0, and the half-widths of their 95% intervals.

    In each row, the player `first` took `points` from `games` against `second`. Rows must be
    independent, but the games within one need not be. Every player must be linked to the rest.

    Where one set of players never took a point from another, the likelihood has no maximum. The
    pairs across that gap are then given a share of one imaginary draw.

    The intervals come from the observed scatter of the rows (Huber, 1967). So they narrow when
    draws are common, or when luck cancels within a row, and widen where Elo fits badly.
    """
    pair_games, pair_points = _pair_totals(first, second, games, points)
    reach = _reachable(pair_games, pair_points)
    share = np.where(pair_games > 0, 2 / len(pair_games), 0)
    prior_games = np.where(reach & reach.T, 0, share)
    strengths = _maximum_likelihood(pair_games + prior_games, pair_points + prior_games / 2)

    expected = _expected(strengths)
    # Fitting hides one row's scatter for each rating. It is put back as that of coin tosses, which
    # also keeps a few equal results from passing for certainty.
    scatter = share * games.max() / 4
    squared_residuals = (points - games * expected[first, second]) ** 2
    np.add.at(scatter, (first, second), squared_residuals)
    np.add.at(scatter, (second, first), squared_residuals)
    inverse = _inverse_information(pair_games + prior_games, expected)
    variances = np.diag(inverse @ _laplacian(scatter) @ inverse)
    return _POINTS * strengths, _POINTS * _Z95 * np.sqrt(variances)


def unbounded(*, first: Array, second: Array, games: Array, points: Array) -> tuple[Array, Array]:
    """Whether these games put no bound below, and no bound above, on each rating [player].

    A gap across which no point was taken could be of any size. The arguments are those of `elo`.
    """
    reach = _reachable(*_pair_totals(first, second, games, points))
    return np.asarray(~reach.all(axis=1)), np.asarray(~reach.all(axis=0))


def _pair_totals(first: Array, second: Array, games: Array, points: Array) -> tuple[Array, Array]:
    """[player, player] the games that each pair played, and the points that its first took."""
    count = int(max(first.max(), second.max())) + 1
    pair_games, pair_points = np.zeros((count, count)), np.zeros((count, count))
    np.add.at(pair_games, (first, second), games)
    np.add.at(pair_points, (first, second), points)
    return pair_games + pair_games.T, pair_points + (pair_games - pair_points).T


def _reachable(pair_games: Array, pair_points: Array) -> Array:
    """[player, player] whether the first took points from the second, if only through others."""
    reach: Array = (pair_points > _MIN_SHARE * pair_games) | np.eye(len(pair_games), dtype=bool)
    for between in range(len(pair_games)):
        reach |= reach[:, [between]] & reach[[between]]
    return reach


def _maximum_likelihood(pair_games: Array, pair_points: Array) -> Array:
    """Newton's method, in steps short enough that it cannot overshoot far."""
    strengths = np.zeros(len(pair_games))
    for _ in range(500):
        expected = _expected(strengths)
        step = _inverse_information(pair_games, expected) @ (
            pair_points - pair_games * expected
        ).sum(axis=1)
        strengths += step / max(np.abs(step).max(), 1)
        if np.abs(step).max() < 1e-10:
            break
    return np.asarray(strengths - strengths.mean())


def _expected(strengths: Array) -> Array:
    """[player, player] the score of the first against the second."""
    return np.asarray(0.5 + 0.5 * np.tanh((strengths[:, None] - strengths) / 2))


def _inverse_information(pair_games: Array, expected: Array) -> Array:
    # Only differences can be measured. Adding a constant pins the mean, and is then taken out.
    pin = 1 / len(pair_games)
    return np.linalg.inv(_laplacian(pair_games * expected * expected.T) + pin) - pin


def _laplacian(weights: Array) -> Array:
    return np.asarray(np.diag(weights.sum(axis=1)) - weights)
