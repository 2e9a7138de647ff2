"""What enters a replay is true of the task in hand."""

import gymnasium
import numpy as np
import pytest
from fake_games import Bribe, lowest
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv

import randori

TINY = {"envs": 4, "rollout": 8, "replay_fill": 20, "minibatch": 8, "updates_per_step": 0.125}
TINY |= {"eval_opponent": None, "sequence": 8}
REPLAYING = pytest.mark.parametrize("algorithm", ["muzero", "qmix"])


def replay_rows(training):
    replay = training._loop.setup.learner.replay
    return replay.read(np.arange(replay.first, replay.end))


def rewards_in(training):
    rows = replay_rows(training)
    return set(rows["rewards" if "rewards" in rows.dtype.names else "reward"].ravel()) - {0}


class FixedRewardEnv(gymnasium.Env):
    """Pays `pay` for each of 5 steps."""

    observation_space, action_space = Box(0, 9, (1,)), Discrete(2)

    def __init__(self, pay=1000.0):
        self.pay = pay

    def set_parameters(self, pay):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), self.pay, self.time == 5, False, {}


@REPLAYING
def test_a_resume_with_another_task_learns_only_from_that_task(algorithm, trainer):
    with trainer(FixedRewardEnv, TINY, algorithm) as first:
        updates = first.fit(iterations=2)["updates"]
    with randori.Trainer.resume(first.run, env=FixedRewardEnv, env_args={"pay": 2.0}) as second:
        assert second.train()["updates"] == updates + 4
        assert rewards_in(second) == {2}
        assert abs(second.agent.value([0.0])) < 50  # Its range is no longer in thousands.
    with randori.Trainer.resume(first.run, env=FixedRewardEnv) as third:
        assert third.train()["replay_games"] == 8


@REPLAYING
def test_a_change_in_mid_episode_drops_the_steps_that_were_held_back(algorithm, trainer):
    stages = [{"until_steps": 32}, {"env_args": {"pay": 2.0}}]
    training = trainer(FixedRewardEnv, TINY | {"stages": stages}, algorithm)
    training.fit(iterations=2)
    assert rewards_in(training) == {2}


@REPLAYING
@pytest.mark.parametrize("by", ["stage", "resume"])
def test_rewards_under_earlier_weights_are_dropped(algorithm, by, trainer):
    config = TINY | {"rollout": 7, "reward_weights": {"bribe": 1}}
    config |= {"perfect_information": True} if algorithm == "muzero" else {"teams": [[0], [1]]}
    later = {"reward_weights": {"bribe": 3}}
    stages = [{"until_steps": 28}, later] if by == "stage" else []
    training = trainer(Bribe, config | {"stages": stages}, algorithm)
    training.train()
    assert rewards_in(training) == {1}
    if by == "resume":
        training.close()
        training = randori.Trainer.resume(training.run, later)
    with training:
        training.train()
        assert rewards_in(training) == {3}


@pytest.mark.parametrize(("weights", "move"), [({}, 1), ({"bribe": 3, "reward": 2}, 0)])
def test_alphazero_searches_for_the_reward_that_it_learns_from(weights, move, trainer):
    game = type("Open", (Bribe,), {"perfect_information": True})
    config = {"reward_weights": weights, "simulations": 64, "search": "puct"}
    training = trainer(game, config, "alphazero")
    training.save()
    agent = randori.load(training.run)
    found = randori.evaluate(game, agent, opponent=lowest, seats=[1], episodes=1)
    assert found.returns == [move]


def test_reanalysis_of_the_old_task_is_not_learned_from(trainer):
    training = trainer(FixedRewardEnv, TINY | {"reanalyse_on": "batches"}, "muzero")
    learner = training._loop.setup.learner
    training.train()
    actor_tasks, source = learner.actor_tasks(1), training._loop.setup.source
    learner.begin_task()
    (fragment,) = source.collect(learner.weights(), 1, lambda count: actor_tasks)
    assert fragment.experience.actor_task.batches
    assert learner.learn([fragment.experience], 32).metrics["served_share"] == 0


class PickSidesGame(randori.Game):
    """Each seat picks a side, and the first wins if they differ."""

    actions, perfect_information = 2, True

    def reset(self):
        self.picks = []
        return [0, 0]

    def legal_actions(self):
        return [0, 1]

    def to_move(self):
        return len(self.picks)

    def step(self, action):
        self.picks.append(action)
        won = (len(self.picks) == 2) * (1 if action != self.picks[0] else -1)
        return np.eye(2)[self.picks[0]], [won, -won], len(self.picks) == 2

    def symmetries(self):
        return [([1, 0], [1, 0])]


@pytest.mark.slow
def test_games_against_a_lopsided_opponent_are_not_mirrored(trainer):
    config = {"envs": 8, "simulations": 4, "replay_fill": 50, "seats": [0], "lr": 0.01, "unroll": 1}
    training = trainer(PickSidesGame, config | {"eval_opponent": None}, "muzero", opponent=lowest)
    training.fit(1500)
    assert training.agent.with_simulations(0).probabilities([0, 0], mask=[1, 1])[1] > 0.9


class UnevenTurnsEnv(AECEnv):
    """Seat 0 moves three times running, and seat 1 once. It is cut after `limit` moves."""

    possible_agents, perfect_information = ("a", "b"), True

    def __init__(self, limit, reordered):
        self.limit, self.reordered, self.metadata = limit, reordered, {}

    def observation_space(self, agent):
        return Box(0, 9, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def observe(self, agent):
        return np.float32([self.time])

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.agent_selection = ["a", "b"], 0, "a"
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys("ab", 0) for _ in range(4)
        )
        self.infos = {"a": {}, "b": {}}

    def step(self, action):
        if self.truncations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self.time += 1
        self.agent_selection = "b" if self.time % 4 == 3 else "a"
        self.truncations = dict.fromkeys("ab", self.time == self.limit)
        if self.reordered:
            self._deads_step_first()


@pytest.mark.parametrize(("limit", "reordered"), [(2, False), (3, False), (3, True)])
def test_a_game_that_is_cut_short_ends_with_its_real_next_mover(limit, reordered, trainer):
    training = trainer(
        UnevenTurnsEnv, TINY, "muzero", env_args={"limit": limit, "reordered": reordered}
    )
    training.train()
    model_input = replay_rows(training)["sight"]
    assert limit in model_input["view"]
    assert model_input["seat"].tolist() == (model_input["view"].ravel() == 3).tolist()
