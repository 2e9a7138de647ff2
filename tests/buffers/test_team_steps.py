import numpy as np
import pytest
from fake_games import Pair
from fake_team_envs import PRESENT, Outage, Relay, Shifts, legal_at

from randori.algorithms.mappo import MAPPO
from randori.algorithms.qmix import QMIX
from randori.buffers.replay import Episodes
from randori.buffers.team_rollout import TeamRollout
from randori.buffers.team_steps import closing_rows
from randori.registry import environments
from randori.toolkit import Context

PAID = [(time + 1) * len(present) for time, present in enumerate(PRESENT)]  # To the team.


def collected(algorithm, env, arguments, steps, **settings):
    """The experience of at least `steps` steps. Each fragment is played by a restored scribe."""
    settings = algorithm.settings.parse({"hidden": [4], "memory_size": 2} | settings)
    with environments.opened(env, 1, arguments) as opened:
        actor = algorithm.actor(opened, settings, Context())
        actor.start(0)
        for policy in actor._policies:
            policy.network.initialise(np.random.default_rng(0))
        found = []
        for _ in range(-(-steps // settings.rollout)):
            found.append(actor.collect().experience)
            saved = actor._writer.state()
            actor._writer.restore(None, actor._runner.step)
            actor._writer.restore(saved, actor._runner.step)
        return found


def pieces(env=Shifts, arguments=None, steps=11, **settings):
    items = Episodes.join(
        [each.items for each in collected(QMIX, env, arguments or {}, steps, **settings)]
    )
    return np.split(items.rows, items.lengths.cumsum()[:-1])


def acting(rows):
    flags = np.concatenate([rows["0"]["acting"], rows["1"]["acting"]], axis=1)
    return ["".join(np.array(list("abc"))[row]) for row in flags]


@pytest.mark.parametrize("rollout", range(1, 7))
def test_members_die_return_and_join_at_every_offset_and_no_reward_is_lost(rollout):
    for rows in pieces(arguments={"ends": True}, rollout=rollout)[:2]:
        assert acting(rows) == PRESENT
        assert rows["reward"].tolist() == PAID
        assert rows["terminated"].tolist() == [0, 0, 0, 0, 1]
        assert rows["0"]["fresh"].T.tolist() == [[1, 0, 0, 1, 0], [1, 0, 0, 0, 0]]
        assert rows["1"]["fresh"][:, 0].tolist() == [0, 0, 1, 0, 0]
        assert rows["0"]["memory"][:, 0].any(axis=1).tolist() == [0, 0, 0, 0, 1]


def test_a_joined_state_holds_only_the_living():
    states = pieces(rollout=4)[1]["state"]
    assert states["alive"].T.tolist() == [
        [1, 0, 0, 1, 1, 1],
        [1, 1, 1, 1, 0, 0],
        [0, 0, 1, 1, 1, 1],
    ]
    assert states["state"]["0"].ravel().tolist() == [0, 0, 0, 3, 4, 5]
    assert states["state"]["1"].ravel().tolist() == [0, 1, 2, 3, 0, 0]
    assert states["state"]["2"].tolist() == [1, 1, 2, 3, 4, 5]  # Its space begins at 1.


@pytest.mark.parametrize("rollout", [1, 2, 3])
@pytest.mark.parametrize("sequence", range(1, 7))
def test_a_cut_sequence_closes_with_the_real_next_observation_state_and_mask(sequence, rollout):
    found = pieces(arguments={"tell": True}, sequence=sequence, rollout=rollout)
    firsts = range(0, 5, sequence)
    for first, rows in zip(firsts, found, strict=False):
        time, closing = min(first + sequence, 5), rows[-1]
        assert rows["reward"][:-1].tolist() == PAID[first:time]
        assert not rows["terminated"].any()
        assert acting(rows)[-1] == [*PRESENT, "ac"][time]
        assert closing["state"]["state"] == 100 + time
        for members in (closing["0"], closing["1"]):
            assert (members["view"][members["acting"]] == time).all()
            assert (members["mask"][members["acting"]] == legal_at(time)).all()
    if len(firsts) > 1:  # The next piece goes on with the memory that play had reached.
        assert np.array_equal(found[1][0]["0"]["memory"], found[0][-1]["0"]["memory"])


def test_where_an_environment_ends_with_no_legal_action_the_last_mask_stands_in():
    closing = pieces(arguments={"last_mask": False})[0][-1]
    assert closing["1"]["mask"].tolist() == [legal_at(4).tolist()]


def test_a_dead_member_with_no_legal_action_is_left_out():
    rows = pieces(Pair, rollout=4)[0]
    assert rows["0"]["acting"].tolist() == [[1, 1], [0, 1], [0, 1]]
    assert rows["0"]["mask"][-1, 1].tolist() == [0, 1, 1]


def test_each_team_has_its_own_rows_and_waits_for_its_turn():
    first, second, *_ = pieces("tictactoe", teams=[[0], [1]])
    assert (first["state"]["team"].tolist(), second["state"]["team"].tolist()) == (
        [0] * len(first),
        [1] * len(second),
    )
    assert len(first) - len(second) in (0, 1)
    assert first["reward"][-1] == -second["reward"][-1] != 0
    assert first["terminated"][-1] & second["terminated"][-1]


def test_where_members_take_turns_a_cut_closes_with_the_next_one_alone():
    rows = pieces(Relay, rollout=4)[0]
    assert rows["0"]["acting"].argmax(axis=1).tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert (rows["0"]["acting"].sum(axis=1) == 1).all()
    assert (rows["state"]["acting"] == rows["0"]["acting"]).all()
    assert (
        rows["reward"][:-1]
        == (rows["0"]["samples"][..., 0] == rows["0"]["view"])[rows["0"]["acting"]][:-1]
    ).all()


def test_a_team_that_is_all_dead_may_return_and_one_that_is_cut_short_ends_before_the_rest():
    early, late = pieces(Outage, steps=5, teams=[["a"], ["b"]])[:2]
    assert early["0"]["view"].ravel().tolist() == [0, 2, 3]
    assert (early["reward"].tolist(), early["terminated"].any()) == ([2, 1, 0], False)
    assert (late["reward"].tolist(), late["terminated"][-1]) == ([1] * 5, True)


@pytest.mark.parametrize("rollout", range(1, 7))
def test_the_teams_steps_run_through_deaths_and_each_decision_knows_its_step(rollout):
    found = collected(MAPPO, Shifts, {"tell": True}, 60, rollout=rollout)
    decisions, course, places = TeamRollout.join([first for first, _ in found])
    times, closing = course.rows["state"]["state"][:, 0].astype(int) - 100, closing_rows(course)
    assert times[~closing].tolist() == [0, 1, 2, 3, 4] * 12
    assert course.rows["reward"][~closing].tolist() == PAID * 12
    assert (times[closing] == times[np.roll(closing, -1)] + 1).all()
    assert (decisions.observations[:, 0] == times[places]).all()
    assert (len(decisions), decisions.carried.any()) == (7 * 12, False)


@pytest.mark.parametrize("rollout", [1, 2, 5])
def test_a_team_that_is_waiting_for_its_turn_is_carried_into_the_next_rollout(rollout):
    found = collected(MAPPO, "tictactoe", {}, 200, rollout=rollout, teams=[[0], [1]], memory="gru")
    decisions, course, _ = TeamRollout.join(found)
    assert (198 <= len(decisions) <= 200, decisions.carried.any()) == (True, True)
    ends = course.rows["terminated"]
    assert (course.rows["reward"][ends].sum(), course.rows["reward"][ends].any()) == (0, True)
