import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from randori import Matchups, UsageError
from randori.base import user_code
from randori.league.matchmaking import opponent_probs, shortlist
from randori.league.roles import ROLES, should_freeze

NAMES = ["main", "main-0", "mx", "main-1", "mx-0", "lx-0", "bot"]
ROLE = {"main": "main", "mx": "main_exploiter", "lx": "league_exploiter", "bot": "outsider"}


def league(me="main", rates=(0.5, 0.9, 0.5, 0.6, 0.2, 0.4, 1), **more):
    lineages = [name.partition("-")[0] for name in NAMES]
    known = {"elo": np.full(7, np.nan), "nash": np.zeros(7)} | more
    return Matchups(
        me=NAMES.index(me),
        names=np.array(NAMES),
        lineages=np.array(lineages),
        roles=np.array([ROLE[each] for each in lineages]),
        frozen=~np.isin(NAMES, ["main", "mx"]),
        win_rates=np.array(rates, float),
        games=np.full(7, 100),
        **{name: np.array(values, float) for name, values in known.items()},
    )


def shares(*weights):
    return np.array(weights) / sum(weights)


@pytest.mark.parametrize(
    ("rule", "weights"),
    [
        ("itself", [1, 0, 0, 0, 0, 0, 0]),
        ("latest", [0, 0, 0, 0, 0, 0, 1]),
        ("last:5", [0, 1, 0, 1, 1, 1, 1]),
        ("last:2", [0, 0, 0, 0, 0, 1, 1]),
        ("fixed:mx", [0, 0, 1, 0, 0, 0, 0]),
        ("hard", [0, 0.01, 0, 0.16, 0.64, 0.36, 0]),
        ("even", [0, 0.09, 0, 0.24, 0.16, 0.24, 0]),
        ("capped", [0, 0.1, 0, 0.4, 0.5, 0.5, 0]),
        ("forgotten", [0, 0, 0, 0.16, 0.64, 0, 0]),
        ("nash", [0, 0, 0, 0.25, 0.75, 0, 0]),
        ("closest", [0, np.exp(-2), 0, 1, 1, 0, 0]),
    ],
)
def test_each_rule_matches_hand_arithmetic(rule, weights):
    view = league(elo=[300, 0, 300, 200, 400, np.nan, np.nan], nash=[0, 0, 0, 0.25, 0.75, 0, 0])
    assert opponent_probs(view, {rule: 1}) == pytest.approx(shares(*weights))


def test_a_main_plays_itself_hard_members_and_those_that_it_has_forgotten():
    hard, forgotten = shares(0, 1, 0, 16, 64, 36, 0), shares(0, 0, 0, 16, 64, 0, 0)
    expected = 0.35 * np.eye(7)[0] + 0.5 * hard + 0.15 * forgotten
    assert opponent_probs(league(), ROLES["main"].opponents) == pytest.approx(expected)


def test_a_main_that_beats_everyone_meets_them_evenly_and_has_forgotten_no_one():
    probs = opponent_probs(league(rates=[1] * 7), ROLES["main"].opponents)
    assert probs == pytest.approx([0.5, 0.1, 0, 0.1, 0.1, 0.1, 0.1])


@pytest.mark.parametrize(
    ("rates", "weights"),
    [
        ([0.11, 0.9, 0.5, 0.5, 0.5, 0.5, 0.5], [1, 0, 0, 0, 0, 0, 0]),
        ([0.1, 0.9, 0.5, 0.5, 0.5, 0.5, 0.5], [0, 0.09, 0, 0.25, 0, 0, 0]),
        ([0] * 7, [0, 1, 0, 1, 0, 0, 0]),
    ],
)
def test_a_main_exploiter_turns_to_past_mains_while_the_live_one_is_hopeless(rates, weights):
    probs = opponent_probs(league("mx", rates), ROLES["main_exploiter"].opponents)
    assert probs == pytest.approx(shares(*weights))


def test_the_roles_have_their_targets_and_resets():
    found = {
        n: (r.reset_chance, np.flatnonzero(r.targets(league())).tolist()) for n, r in ROLES.items()
    }
    members = [1, 3, 4, 5, 6]
    assert list(found.values()) == [(0, members), (1, [0]), (0.25, members), (1, [0])]


@pytest.mark.parametrize(
    ("steps", "rates", "expected"),
    [
        (99, [1], False),
        (100, [0.7, 1], True),
        (199, [0.69, 1], False),
        (200, [0], True),
        (100, [], False),
    ],
)
def test_a_lineage_freezes_once_it_beats_all_targets_or_at_twice_the_steps(steps, rates, expected):
    assert should_freeze(steps, 100, np.array(rates), 0.7) == expected


@given(st.lists(st.sampled_from([0, 0.01, 1, 30]), min_size=1, max_size=30), st.integers(1, 8))
def test_a_shortlist_is_short_and_on_average_has_the_same_probs(weights, max_players):
    probs = np.array(weights, float)
    lists = np.array([shortlist(probs, max_players, offset) for offset in np.arange(200) / 200])
    assert np.count_nonzero(lists, axis=1).max() <= max_players
    assert not lists[:, probs == 0].any()
    np.testing.assert_allclose(lists.mean(axis=0), probs, atol=probs.sum() / 100)


def test_a_users_rule_gives_weights_or_a_dict_and_anything_else_is_named():
    def probs(answer):
        return opponent_probs(league(), {user_code.hold(lambda view: answer): 1})

    assert probs({"bot": 3, "main": 1}) == pytest.approx([0.25, 0, 0, 0, 0, 0, 0.75])
    assert probs([0] * 7) == pytest.approx(np.eye(7)[0])
    for wrong in ([1], [-1] * 7, [np.nan] * 7, {"nobody": 1}, None, "bot"):
        with pytest.raises(UsageError, match="weight of 0 or more for each of the 7 players"):
            probs(wrong)
