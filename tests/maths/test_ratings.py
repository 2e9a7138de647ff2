import itertools

import numpy as np
import pytest

from randori.maths.ratings import elo, unbounded


def rate(*results):
    """Each result is (first, second, wins, draws, losses)."""
    rows = [
        (a, b, 1, point) for a, b, *counts in results for point in np.repeat([1, 0.5, 0], counts)
    ]
    first, second, games, points = np.array(rows).T
    return elo(first=first.astype(int), second=second.astype(int), games=games, points=points)


def test_three_points_in_four_is_191_elo_however_they_are_scored():
    gap = 400 * np.log10(3)
    (decisive, wide), (drawn, narrow) = rate((0, 1, 300, 0, 100)), rate((1, 0, 0, 200, 200))
    assert decisive == pytest.approx([gap / 2, -gap / 2]) == drawn
    binomial = 1.96 * 400 / np.log(10) / np.sqrt(400 * 0.75 * 0.25) / 2
    assert wide == pytest.approx(binomial, rel=0.01)
    assert narrow == pytest.approx(binomial / np.sqrt(3), rel=0.01)


def test_a_chain_adds_up():
    ratings, _ = rate((0, 1, 10, 0, 1), (1, 2, 10, 0, 1))
    assert ratings == pytest.approx([400, 0, -400])


@pytest.mark.parametrize("games", [1, 100, 100_000])
def test_perfect_scores_give_finite_ratings_in_the_right_order(games):
    ratings, reaches = rate(*[(a, b, games, 0, 0) for a, b in itertools.combinations(range(4), 2)])
    assert (np.diff(ratings) < 0).all()
    assert (reaches > 10).all()
    assert (reaches < 2000).all()


def test_more_straight_wins_show_a_larger_gap_and_only_draws_still_leave_doubt():
    assert rate((0, 1, 10, 0, 0))[0][0] < rate((0, 1, 100, 0, 0))[0][0]
    ratings, reaches = rate((0, 1, 0, 50, 0))
    assert ratings == pytest.approx([0, 0])
    assert 0 < reaches[0] < 10


@pytest.mark.parametrize(
    ("truth", "draws"), [([-50, 50], 0), ([-200, 0, 50, 150], 0), ([-100, 0, 100], 0.9)]
)
def test_the_intervals_cover_the_truth(truth, draws):
    generator, covered = np.random.default_rng(0), []
    for _ in range(300):
        results = []
        for a, b in itertools.combinations(range(len(truth)), 2):
            score = 1 / (1 + 10 ** ((truth[b] - truth[a]) / 400))
            half = draws * min(score, 1 - score)
            results.append(
                (a, b, *generator.multinomial(60, [score - half, 2 * half, 1 - score - half]))
            )
        ratings, reaches = rate(*results)
        covered.append(np.abs(ratings - truth) <= reaches)
    assert 0.92 <= np.mean(covered) <= 0.98


def test_a_gap_across_which_no_point_was_taken_leaves_ratings_unbounded():
    first, second = np.array([0, 1, 2]), np.array([1, 2, 3])
    below, above = unbounded(
        first=first, second=second, games=np.full(3, 10), points=np.array([6, 10, 10])
    )
    assert (below.tolist(), above.tolist()) == ([0, 0, 1, 1], [1, 1, 1, 0])


@pytest.mark.parametrize("fraction", [-1e-15, 1e-300, 1e-17, 1e-12, 1e-7, 1e-3])
def test_a_tiny_fraction_of_a_point_still_gives_finite_ratings(fraction):
    first, second = np.triu_indices(8, 1)
    games = np.full(len(first), 100.0)
    ratings, widths = elo(first=first, second=second, games=games, points=games * 0 + fraction)
    assert np.isfinite(widths).all()
    assert (np.diff(ratings) > 0).all()
