"""Arenas of games for three or more."""

import itertools

import numpy as np
import pytest
from fake_games import HighCard, highest, lowest

import randori
from randori.collect.lineups import lineups_at_table


def middle():
    return 1


@pytest.mark.parametrize(("sides", "players"), [(3, 3), (4, 4), (4, 3), (7, 5)])
def test_each_player_has_each_seat_equally_often(sides, players):
    lineups = lineups_at_table(np.eye(sides, dtype=bool), players)
    assert all(np.bincount(seat).tolist() == [2] * players for seat in lineups.T)
    assert all(len(set(lineup)) == players for lineup in lineups)


def test_three_players_share_one_table_and_are_compared_by_their_placings():
    found = randori.arena(HighCard, [lowest, middle, highest], games=12, opening=0)
    records = {(each.a, each.b): (each.wins, each.draws, each.losses) for each in found.pairs}
    # By themselves, `middle` would beat `lowest`. Beside `highest`, both lose alike.
    assert list(records.values()) == [(0, 12, 0), (0, 0, 12), (0, 0, 12)]
    assert [each["seats"] for each in found.pairs[0].by_seat] == [[0], [2], [1]]
    assert found.ratings[0].player == "highest"


def test_every_two_of_many_players_meet():
    found = randori.arena(HighCard, ["random"] * 7, games=6, env_args={"seats": 4})
    assert len(found.pairs) == len(list(itertools.combinations(range(7), 2)))
    assert all(each.wins + each.draws + each.losses in (6, 12, 18) for each in found.pairs)


@pytest.mark.slow
def test_the_intervals_of_equal_players_cover_zero():
    arenas = [randori.arena(HighCard, ["random"] * 3, games=60, seed=seed) for seed in range(60)]
    intervals = [rating.elo_ci95 for each in arenas for rating in each.ratings]
    assert np.mean([low < 0 < high for low, high in intervals]) > 0.92
