"""The episode tracker, which only observes a runner."""

import numpy as np
from fake_envs import Scripted

from randori.agents.player import NamedPlayer
from randori.collect.episode_stats import EpisodeTracker
from randori.collect.runner import EnvRunner
from randori.players.scripts import RandomPlayer


def test_an_episodes_last_reward_goes_to_the_player_that_sat_there_during_it():
    env = Scripted(1, [([0], [1, 2], "--"), ([0, 1], [10, 20], "tt")])
    players = [NamedPlayer(name, RandomPlayer(env)) for name in ("own", "opponent")]
    runner = EnvRunner(env, players, np.array([[0, 1], [1, 0]]))
    tracker = EpisodeTracker(runner, None)
    runner.reset(0)
    for _ in range(4):
        tracker.decide(runner.choose())
        tracker.observe(runner.advance())
    report = tracker.report()
    assert (report.steps, report.agent_steps, report.lengths) == (4, 6, [2, 2])
    assert report.returns == [11, 22]
    assert report.seat_returns == [[11, None], [None, 22]]
