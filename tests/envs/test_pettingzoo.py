import fake_games
import numpy as np
import pettingzoo
import pytest
from fake_games import Visitors, VisitorsInTurn

import randori
from randori import UsageError
from randori.algorithms.ppo import PPOSettings
from randori.buffers.rollout import Rollout
from randori.registry.environments import opened
from randori.toolkit import Context, policy_actor

SPREAD = "pettingzoo:mpe2:mpe/simple_spread-v4"


def rollouts(kind, length, steps, **arguments):
    """Each seat's first `steps` steps, which are collected `length` at a time."""
    settings = PPOSettings(rollout=length, policies="separate", memory="gru", memory_size=2)
    with opened(kind, 1, arguments) as env:
        actor = policy_actor(env, settings, Context())
        for weights in (each for policy in actor._policies for each in policy.network.parameters()):
            weights.data.fill_(0.1)  # With zeros, a memory would stay blank whatever it saw.
        actor.start(0)
        parts = [actor.collect().experience for _ in range(-(-steps // length))]
    return [Rollout.join(each) for each in zip(*parts, strict=True)]


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("length", [1, 2, 3, 4, 5, 7])
@pytest.mark.parametrize("kind", [Visitors, VisitorsInTurn])
def test_agents_join_die_and_return_at_every_offset(kind, length, listed):
    seats = rollouts(kind, length, 30, listed=listed)
    for rollout, times, deaths, births in zip(
        seats,
        ([0, 1, 4, 5], range(6), [3, 4, 5]),
        ([1, 5], [], [5]),
        ([0, 4], [0], [3]),
        strict=True,
    ):
        seen = rollout.observations[:, 0]
        assert seen[: 2 * len(times)].tolist() == [*times, *times]
        assert (rollout.rewards == seen + 1).all()
        assert (rollout.terminated == np.isin(seen, deaths)).all()
        assert (rollout.cut_observations[:, 0] == seen[rollout.cut] + 1).all()
        assert (~rollout.memories.any(axis=1) == np.isin(seen, births)).all()
    assert seats[1].cut[seats[1].observations[:, 0] == 5].all()


@pytest.mark.parametrize("kind", [Visitors, VisitorsInTurn])
def test_no_reward_is_lost_and_seats_with_other_spaces_get_their_own_policy(kind, trainer):
    training = trainer(kind, {"envs": 2, "rollout": 40})
    result = training.train()
    assert [seat["return_mean"] for seat in result["seats"].values()] == [14, 21, 15]
    for each in result["policies"].values():
        own = [[14, 21, 15][seat] for seat in each["seats"]]
        assert (each["return_min"], each["return_max"]) == (min(own), max(own))
    policies = [(each["seats"], each["return_mean"]) for each in result["policies"].values()]
    assert policies == [([0, 1], 17.5), ([2], 15)]
    assert (result["return_mean"], result["info"]["c/time"]["max"]) == (50, 6)
    agent = randori.load(training.save())
    assert agent.act([1.0], seat=1)[0] in (0, 1)
    assert agent.act([1.0, 1.0], seat=2)[0].shape == (1,)
    assert randori.evaluate(kind, agent, episodes=3).seat_returns == [14, 21, 15]


@pytest.mark.parametrize("length", [1, 2, 3, 4, 7])
def test_what_an_agent_is_paid_once_it_is_out_reaches_its_last_action_once(length):
    class Mourned(Visitors):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, rewards | {"a": 100} if self.time == 3 else rewards, *rest

    first = rollouts(Mourned, length, 20)[0]
    assert first.rewards[:8].tolist() == [1, 102, 5, 6] * 2
    assert first.terminated[:8].tolist() == [False, True] * 4


def test_spaces_that_change_between_episodes_are_refused():
    from pettingzoo.test.example_envs import generated_agents_env_v0

    with pytest.raises(UsageError, match="change from one episode to another"):
        randori.evaluate(generated_agents_env_v0.env, "random")


def test_a_classic_game_is_what_pettingzoos_own_loop_gives():
    env, paid = pettingzoo.make("aec", "classic/connect_four-v3"), {}
    env.reset(seed=0)
    for agent in env.agent_iter():
        seen, reward, over, *_ = env.last()
        paid[agent] = paid.get(agent, 0) + reward
        env.step(None if over else int(np.flatnonzero(seen["action_mask"])[0]))
    for name in ("pettingzoo:classic/connect_four-v3", "connect4"):
        found = randori.evaluate(name, fake_games.lowest, episodes=2, opening=0)
        assert (found.seat_returns, found.length_mean) == (list(paid.values()), 19)


def test_an_illegal_move_is_an_error_where_pettingzoo_would_only_end_the_game():
    with pytest.raises(UsageError, match="player centre chose the illegal action 4"):
        randori.evaluate("pettingzoo:classic/tictactoe-v3", fake_games.centre, opponent="random")


def test_a_parallel_game_from_another_package_follows_its_seed(trainer):
    first, again, other = (
        randori.evaluate(SPREAD, "random", episodes=3, seed=s) for s in (0, 0, 1)
    )
    assert first.returns == again.returns != other.returns
    assert (first.length_mean, len(first.seat_returns)) == (25, 3)
    result = trainer(SPREAD, {"envs": 1, "rollout": 30}, env_args={"N": 2}).train()
    assert (result["steps"], result["agent_steps"], result["episodes"]) == (30, 60, 1)


def test_a_team_can_be_trained_against_a_script(trainer):
    name = next(f"pettingzoo:mpe2:{each}" for each in mpe_names() if "simple_tag" in each)
    training = trainer(name, {"envs": 1, "rollout": 25, "seats": [0, 1, 2]}, opponent="random")
    assert list(training.train()["seats"]) == ["0", "1", "2"]
    found = randori.evaluate(name, training.agent, opponent="random", seats=[0, 1, 2], episodes=1)
    assert found.seat_returns[3] is None
    with pytest.raises(UsageError, match="cannot swap seats"):
        randori.arena(name, [training.agent, "random"], seats=[3])


def mpe_names():
    import mpe2  # noqa: F401

    return pettingzoo.parallel_registry


def test_an_agent_with_no_seat_is_refused():
    class Stranger(Visitors):
        def __init__(self):
            super().__init__()
            self.possible_agents = ["a", "b"]

    with pytest.raises(UsageError, match=r"'c' joined.*possible_agents"):
        randori.evaluate(Stranger, "random")
