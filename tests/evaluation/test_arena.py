import collections

import fake_games
import numpy as np
import pytest
from fake_games import Cycling, Duel, Nim, highest, lowest

import randori
from randori import UsageError
from randori.registry import environments


def record(pair):
    return pair.wins, pair.draws, pair.losses


@pytest.mark.parametrize("games", [1, 7, 17, 45])
def test_exactly_the_games_asked_for_are_played_with_seats_rotated(games):
    found = randori.arena(Nim, ["random", fake_games.whim, "random"], games=games)
    assert [(pair.a, pair.b) for pair in found.pairs] == [
        ("random", "whim"),
        ("random", "random (2)"),
        ("whim", "random (2)"),
    ]
    for pair in found.pairs:
        assert sum(record(pair)) == games
        by_seat = {tuple(s["seats"]): s["wins"] + s["draws"] + s["losses"] for s in pair.by_seat}
        assert by_seat == {(0,): -(-games // 2), (1,): games // 2}


@pytest.mark.slow
def test_the_expert_never_loses_at_tictactoe_and_is_rated_first():
    found = randori.arena("tictactoe", ["expert", "random", "minimax:2", "minimax:9"], games=200)
    assert [(pair.losses, pair.opening) for pair in found.pairs[:3]] == [(0, 0)] * 3
    assert record(found.pairs[2]) == (0, 200, 0)
    assert [rating.player for rating in found.ratings][2:] == ["minimax:2", "random"]
    assert sum(rating.elo for rating in found.ratings) == pytest.approx(0, abs=1e-6)


def test_two_deterministic_players_do_not_repeat_one_game():
    boards = collections.Counter()

    def noting(board, legal):
        boards[board.tobytes()] += board.sum() in (4, 5)
        return legal[0]

    (pair,) = randori.arena("connect4", [noting, highest]).pairs
    assert pair.opening == 3
    assert len(+boards) > 70
    assert all(0 < seat["wins"] < 50 for seat in pair.by_seat)
    (repeated,) = randori.arena("connect4", [lowest, highest], opening=0).pairs
    assert [seat["wins"] for seat in repeated.by_seat] == [50, 0]


def test_both_seatings_meet_the_same_openings_and_the_same_seeds():
    (opened,) = randori.arena("connect4", [lowest, lowest], games=200).pairs
    (dealt,) = randori.arena("openspiel:kuhn_poker", [highest, highest], games=50).pairs
    for pair in (opened, dealt):
        assert pair.wins == pair.losses > 0
        assert (pair.return_mean, pair.return_ci95) == (0, None)
    assert dealt.opening == 0


def test_a_game_of_one_move_is_never_played_for_the_players():
    (pair,) = randori.arena("rps", [lambda: 1, lambda: 0]).pairs
    assert (record(pair), pair.opening) == ((100, 0, 0), 0)


def test_a_one_sided_pair_in_a_game_of_chance_is_not_taken_to_repeat_itself():
    class Long(Duel):
        def step(self, action):
            self.waited = getattr(self, "waited", 0) + 1
            return super().step(action) if self.waited % 4 in (1, 0) else ([0], [0, 0], False)

    for seed in range(10):
        assert randori.arena(Long, [lambda: 8, lambda: 0], seed=seed).pairs[0].opening == 0


def test_results_do_not_depend_on_how_many_games_share_a_batch(monkeypatch):
    def play():
        return [
            randori.arena("connect4", pair, games=41)
            for pair in (["random", "mcts:5"], [lowest, Cycling])
        ]

    together = play()
    monkeypatch.setattr(environments, "_MAX_COMPILED_COPIES", 3)
    assert play() == together


def test_with_three_seats_each_player_sits_alone_in_each():
    (pair,) = randori.arena("openspiel:kuhn_poker(players=3)", [highest, lowest], games=60).pairs
    assert sorted(seat["seats"] for seat in pair.by_seat) == [[0], [0, 1], [0, 2], [1], [1, 2], [2]]
    assert pair.return_mean > 1


@pytest.mark.slow
def test_simulated_players_of_known_strength_are_covered():
    players, covered = [lambda: 0, lambda: 2, lambda: 4], []
    for seed in range(30):
        ratings = randori.arena(Duel, players, games=40, seed=seed, env_args={"draws": 0.5}).ratings
        for rating, truth in zip(
            sorted(ratings, key=lambda r: r.player), (-100, 0, 100), strict=True
        ):
            covered.append(rating.elo_ci95[0] <= truth <= rating.elo_ci95[1])
    assert 0.88 <= np.mean(covered) < 1


@pytest.mark.slow
def test_equal_players_are_seldom_told_apart_in_a_few_rounds_of_many_seats():
    arenas = [
        randori.arena("openspiel:kuhn_poker(players=6)", ["random"] * 2, games=24, seed=seed)
        for seed in range(50)
    ]
    intervals = [(each.ratings[0].elo_ci95, each.pairs[0].return_ci95) for each in arenas]
    assert (np.mean(np.prod(intervals, axis=2) <= 0, axis=0) >= 0.88).all()


def test_games_that_are_cut_are_counted():
    assert randori.arena("connect4", ["random"] * 2, games=9, max_steps=3).pairs[0].unfinished == 9


def test_different_networks_meet_each_with_its_own_hidden_state_and_preprocessing(trainer):
    configs = [{"memory": "lstm", "memory_size": 5}, {"frames": 3, "policies": "separate"}]
    agents = [trainer("tictactoe", config).agent for config in configs]
    found = randori.arena(
        "tictactoe", [*agents, trainer("tictactoe", algorithm="pg").agent, Cycling], games=10
    )
    assert [sum(record(pair)) for pair in found.pairs] == [10] * 6


@pytest.mark.parametrize(
    ("env", "players", "options", "message"),
    [
        ("cartpole", ["random", "random"], {}, "No one wins or loses"),
        ("openspiel:tiny_hanabi", ["random", "random"], {}, "No one wins or loses"),
        ("rps", "random", {}, "2 to 200 players, not 1"),
        ("rps", ["random", "random"], {"games": 0}, "`games` must be"),
        ("rps", ["random", "random"], {"seats": [0, 1]}, "leave the rest"),
        (
            "tictactoe",
            ["random", fake_games.centre],
            {},
            "player centre chose the illegal action 4",
        ),
    ],
)
def test_mistakes_are_named(env, players, options, message):
    with pytest.raises(UsageError, match=message):
        randori.arena(env, players, **options)
