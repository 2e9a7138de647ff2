import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from randori.collect.outcomes import outcomes
from randori.league.payoffs import Payoffs
from randori.league.standings import Founder, LeagueStandings
from randori.maths.equilibria import nash_mixture

SEATS = np.eye(2, dtype=bool)


def games(first, second, returns):
    returns = np.array(returns, float)
    players = np.tile([first, second], (len(returns), 1))
    return outcomes(players, np.outer(returns, [1, -1]), SEATS)


def table(*played):
    payoffs = Payoffs()
    for each in played:
        payoffs.add(each)
    return payoffs.record(np.arange(2), np.arange(2))


def standings(members, rated=32):
    made = LeagueStandings(rated, by_returns=True)
    made.add_founder(Founder("main", "main"))
    for _ in range(members):
        made.freeze(0)
    return made


@pytest.mark.parametrize("by_returns", [False, True])
def test_a_draw_is_half_a_win_and_a_few_games_say_nothing(by_returns):
    rates = table(games(0, 1, [1] * 5 + [0] * 2 + [-1])).win_rates(by_returns)
    assert rates.tolist() == [[0.5, 0.75], [0.25, 0.5]]
    assert table(games(0, 1, [1] * 7)).win_rates(by_returns)[0, 1] == 0.5


def test_the_two_sides_count_alike_however_often_each_was_played():
    record = table(games(0, 1, [1] * 90), games(1, 0, [1] * 10))  # Whoever sits first wins.
    assert (record.games[0, 1], record.win_rates(True)[0, 1], record.margins[0, 1]) == (100, 0.5, 0)


def test_winning_most_hands_can_be_losing():
    record = table(games(0, 1, [1] * 8 + [-10] * 2))
    assert record.margins[0, 1] == pytest.approx(-1.2)
    assert [record.win_rates(kind)[0, 1] for kind in (False, True)] == pytest.approx([0.8, 8 / 28])


def test_one_game_between_others_cannot_move_a_pairs_win_rate():
    played = games(0, 1, [1] * 150 + [-1] * 50)
    assert table(played, games(2, 3, [100]), games(0, 2, [100])).win_rates(True)[0, 1] == 0.75


def test_a_table_that_was_stored_without_stakes_keeps_its_win_rates():
    payoffs, players = Payoffs(), np.arange(4)
    played = {(0, 1): [2] * 6 + [-2, 0], (1, 2): [2, -2] * 4, (0, 2): [2] * 8, (2, 3): [100]}
    for pair, returns in played.items():
        payoffs.add(games(*pair, returns))
    older = Payoffs()
    older.restore({"pairs": payoffs.pairs, "sums": payoffs.sums[:, :5], "stake": 100.0})
    np.testing.assert_array_equal(older.sums, payoffs.sums)
    assert older.record(players, players).win_rates(True)[0, 1] == 6.5 / 8


def test_a_side_is_paid_the_mean_of_its_seats():
    sides = np.array([[1, 1, 0], [0, 0, 1]], bool)
    (game,) = outcomes(np.array([[3, 4]]), np.array([[1.0, 3, 5]]), sides)
    assert game["returns"].tolist() == [2, 5]


def test_forgetting_favours_recent_games_and_leaves_other_pairs_alone():
    payoffs, players = Payoffs(), np.arange(3)
    payoffs.add(np.concatenate([games(0, 1, [-1] * 40), games(2, 1, [1] * 40)]))
    payoffs.fade(0, 0.75, 30)
    payoffs.add(games(0, 1, [1] * 30))
    record = payoffs.record(players, players)
    assert (record.scores[0, 1], record.games[0, 1], record.games[2, 1]) == (0.75, 40, 40)
    for _ in range(50):
        payoffs.fade(0, 0.5, 1)
    assert payoffs.record(players, players).games[0, 1] == pytest.approx(5 * 0.999**47)
    payoffs.erase(0)
    assert payoffs.pairs.tolist() == [[2, 1]]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4), st.integers(-3, 3)), max_size=60))
def test_the_table_is_a_plain_count_in_any_order(played):
    payoffs, played = Payoffs(), [each for each in played if each[0] != each[1]]
    for first, second, paid in played:
        payoffs.add(games(first, second, [paid]))
    record = payoffs.record(np.arange(5), np.arange(5))
    for (own, other), count in np.ndenumerate(record.games):
        assert count == sum({own, other} == {*each[:2]} for each in played)
    np.testing.assert_allclose(record.win_rates(True) + record.win_rates(True).T, 1)


def test_the_nash_mixture_of_biased_rock_paper_scissors():
    payoffs = np.array([[0, -1, 2, 1], [1, 0, -1, 1], [-2, 1, 0, 1], [-1, -1, -1, 0]])
    assert nash_mixture(payoffs) == pytest.approx([0.25, 0.5, 0.25, 0])


@given(st.integers(1, 12), st.integers(0, 99), st.sampled_from([1e-6, 1, 1e6]))
def test_nothing_beats_the_nash_mixture(size, seed, scale):
    half = np.random.default_rng(seed).normal(size=(size, size)) * scale
    assert (nash_mixture(half - half.T) @ (half - half.T)).min() > -1e-5 * scale


def test_a_member_joins_the_nash_mixture_only_once_it_has_met_the_others():
    made = standings(4)
    for winner, loser in [(2, 1), (3, 2), (1, 3)]:
        made.payoffs.add(games(winner, loser, [1] * 8))
    made.nash = made.equilibrium(np.arange(1, 5))
    assert made.nash == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3, 0])
    assert sorted(map(sorted, made.least_certain_pairs(3, made.field()).tolist())) == [
        [1, 4],
        [2, 4],
        [3, 4],
    ]
    for loser in (1, 2, 3):
        made.payoffs.add(games(4, loser, [1] * 8))
    assert made.equilibrium(made.field()).tolist() == [0, 0, 0, 0, 1]


def test_the_least_certain_pair_is_the_one_with_few_games_and_no_clear_winner():
    made = standings(3)
    for pair, returns in {(1, 2): [1] * 20, (1, 3): [1, -1] * 10, (2, 3): [1, -1] * 500}.items():
        made.payoffs.add(games(*pair, returns))
    assert list(map(sorted, made.least_certain_pairs(2, made.field()).tolist())) == [[1, 3], [1, 2]]


def test_elo_is_from_the_oldest_member_and_needs_a_link_to_it():
    made = standings(3)
    made.payoffs.add(np.concatenate([games(2, 1, [1] * 100 + [-1] * 10), games(0, 2, [1, -1] * 9)]))
    assert made.ratings() == pytest.approx([400, 0, 400, np.nan], nan_ok=True)


def test_the_rated_are_the_oldest_the_newest_outsiders_and_the_mixture():
    made = standings(5, rated=5)
    made.add_founder(Founder("bot", "outsider", "random"))
    for _ in range(5):
        made.freeze(0)
    made.nash = np.eye(len(made.names))[3]
    rated = set(made.names[made.field()])
    assert rated == {"main-0", "bot", "main-2", "main-9", "main-8"}
    assert LeagueStandings.from_state(made.state()).names.tolist() == made.names.tolist()
