from dataclasses import replace

import numpy as np
import pytest
from fake_envs import Relay, Scripted
from gymnasium.spaces import Box, Discrete

from randori import RandoriError
from randori.agents.player import ActOutput, NamedPlayer
from randori.collect.runner import EnvRunner
from randori.envs.env import Env, EnvSpec, SeatGroup, Step
from randori.players.scripts import RandomPlayer


class CountingPlayer:
    """Counts its own turns in memory, and logs what it was shown."""

    memory_size = 1

    def __init__(self):
        self.seen = []

    def check_fit(self, group):
        pass

    def choose(self, turn):
        self.seen.append((turn.seats.tolist(), turn.memory[:, 0].tolist()))
        return ActOutput(np.ones(len(turn.seats), int), turn.memory + 1)


def seated(env, *players, lineups=((0, 1),)):
    named_players = [NamedPlayer(str(index), player) for index, player in enumerate(players)]
    return EnvRunner(env, named_players, np.array(lineups) if len(players) > 1 else None)


def play(runner, steps):
    runner.reset(0)
    for _ in range(steps):
        runner.choose()
        runner.advance()


SCRIPT = [([0], [0, 0], "--"), ([0, 1], [0, 0], "t-"), ([0, 1], [0, 0], "cc")]


def test_each_player_sees_only_its_seats_with_fresh_memory_for_each_trajectory():
    first, second = CountingPlayer(), CountingPlayer()
    play(seated(Scripted(1, SCRIPT), first, second), 5)
    assert first.seen == [([0], [count]) for count in (0, 1, 0, 0, 1)]
    assert second.seen == [([1], [count]) for count in (0, 1, 0)]


def test_lineups_change_only_between_episodes():
    first, second = CountingPlayer(), CountingPlayer()
    play(seated(Scripted(2, SCRIPT), first, second, lineups=[[0, 1], [1, 0]]), 4)
    assert [seats for seats, _ in first.seen] == [[0], [0, 1], [0, 1], [0]]
    assert [memory for _, memory in first.seen] == [[0], [1, 0], [0, 1], [0]]


def test_one_player_in_several_seats_is_asked_once_for_them_all():
    player = CountingPlayer()
    play(seated(Scripted(2, SCRIPT), player), 2)
    assert player.seen == [([0, 0], [0, 0]), ([0, 1, 0, 1], [1, 0, 1, 0])]


class TwoGroupEnv(Env):
    layout = EnvSpec(
        (
            SeatGroup((0, 2), Discrete(1), Discrete(2, start=7)),
            SeatGroup((1,), Box(0, 1, (3,)), Box(4, 5, (2,))),
        )
    )
    copies = 50

    def reset(self, seeds):
        return Step.allocate(self.layout, self.copies)

    def step(self, actions):
        self.actions = actions
        return self.reset(None)


def test_groups_with_different_spaces_have_their_own_arrays():
    env = TwoGroupEnv()
    play(seated(env, RandomPlayer(env)), 1)
    discrete, continuous = env.actions
    assert (discrete.shape, set(discrete.ravel())) == ((50, 2), {7, 8})
    assert continuous.shape == (50, 1, 2)
    assert 4 <= continuous.min() < 4.1 < 4.9 < continuous.max() <= 5


def test_an_env_spec_must_hold_every_seat_once():
    with pytest.raises(ValueError, match="each seat"):
        EnvSpec((replace(TwoGroupEnv.layout.groups[0], seats=(0, 0)),))


def test_an_empty_mask_is_an_error_only_when_its_seat_must_act():
    env = Relay(2, stuck=True)
    runner = seated(env, RandomPlayer(env))
    runner.reset(0)
    runner.choose()
    with pytest.raises(RandoriError, match=r"no legal action at its step 1 \(copy 0, seat 1\)"):
        runner.advance()


def test_an_episode_cannot_end_while_a_seat_in_it_plays_on():
    env = Scripted(1, [([0], [0, 0], "t-")])
    runner = seated(env, RandomPlayer(env))
    with pytest.raises(RandoriError, match=r"neither terminated nor truncated.*seat 1"):
        play(runner, 1)
