"""Opponents who change from game to game, and mixtures."""

import collections
from dataclasses import replace

import numpy as np
import pyspiel
import pytest
from open_spiel.python import policy
from open_spiel.python.algorithms import exploitability, policy_aggregator

import randori
from randori.agents.dispatch import choose_by
from randori.agents.mixture import Mixture
from randori.agents.player import ActOutput, NamedPlayer
from randori.algorithms.ppo import PPOSettings
from randori.collect.runner import EnvRunner
from randori.envs.builtin import Connect4, TicTacToe
from randori.envs.compiled_games.vector import CompiledGameVector
from randori.players.batched_policies import BatchedPolicies
from randori.players.opponent_sampler import (
    SELF_PLAY,
    MatchSpec,
    OpponentDistribution,
    OpponentSampler,
)
from randori.toolkit import Context, policy_actor


class RecordingOpponent:
    """Counts its own moves in its memory, and notes what it is shown."""

    memory_size = 1

    def __init__(self, player_id, seen):
        self.player_id, self.seen, self.calls = player_id, seen, 0

    def seat(self, env):
        return NamedPlayer(f"opponent {self.player_id}", self)

    def choose(self, turn):
        self.calls += 1
        own_pieces = turn.observations[:, 0].sum(axis=(1, 2))
        np.testing.assert_array_equal(turn.memory[:, 0], own_pieces)
        for copy, seat, pieces in zip(turn.copies, turn.seats, own_pieces, strict=True):
            self.seen[copy] += [[]] * int(pieces == 0)
            self.seen[copy][-1].append((self.player_id, seat))
        return ActOutput(turn.masks.argmax(axis=1), turn.memory + 1)


def test_an_opponent_keeps_its_seat_and_memory_for_a_whole_game_and_is_asked_in_batches():
    env, seen = CompiledGameVector(Connect4(), 200), collections.defaultdict(list)
    opponent_sampler = OpponentSampler(env, MatchSpec(np.eye(2, dtype=bool), memory_size=1))
    players = {player_id: RecordingOpponent(player_id, seen) for player_id in (3, 5, 9)}
    settings = PPOSettings(rollout=50, hidden=(4,))
    actor = policy_actor(env, settings, Context(opponent=NamedPlayer("league", opponent_sampler)))
    opponent_sampler.enter(
        OpponentDistribution(0, {3: players[3], 5: players[5]}, {SELF_PLAY: 0.5, 3: 0.4, 5: 0.1})
    )
    actor.start(0)
    assert [np.mean(opponent_sampler.facing == n) for n in (SELF_PLAY, 3, 5)] == pytest.approx(
        [0.5, 0.4, 0.1], abs=0.1
    )
    first = actor.collect()
    assert max(each.calls for each in players.values()) == 50
    assert 0.65 < len(first.experience) / first.report.steps < 0.85  # Both seats of self-play.

    opponent_sampler.enter(OpponentDistribution(0, {9: players[9]}, {9: 1.0}))
    second = actor.collect()
    assert second.report.facing == {9}
    assert all(len(set(game)) == 1 for copy in seen.values() for game in copy)
    ended = np.concatenate([*first.report.outcomes, *second.report.outcomes])["players"]
    counted = collections.Counter((max(pair), int(pair.argmax())) for pair in ended)
    begun = collections.Counter(game[0] for copy in seen.values() for game in copy)
    assert all(
        counted[player_id, seat] == begun[player_id, seat] > 0
        for player_id in (3, 5)
        for seat in (0, 1)
    )


@pytest.mark.parametrize(
    "architecture", [{}, {"normalise_observations": False, "shared_network": True}]
)
def test_batched_policies_play_just_as_each_would_alone(architecture, trainer):
    config = {"lr": 0.05, "eval_opponent": None}
    made = [
        trainer("tictactoe", config | more, seed=s)
        for s, more in enumerate([architecture] * 3 + [{"frames": 2}])
    ]
    named_players = {
        n: NamedPlayer("agent", each.train() and each.agent) for n, each in enumerate(made)
    }
    runner = EnvRunner(CompiledGameVector(TicTacToe(), 100), [named_players[3]])
    runner.reset(0)
    for _ in range(4):
        turn = runner.choose()[0].turn
        runner.advance()
    turn, which = replace(turn, memory=turn.memory[:, :0]), np.arange(100) % 3
    batched = BatchedPolicies(named_players, lambda turn: which)
    assert list(batched.agents) == [0, 1, 2]
    np.testing.assert_array_equal(
        batched.choose(turn).actions, choose_by(turn, which, named_players).actions
    )


@pytest.fixture
def poker_agents(trainer):
    made = [
        trainer("openspiel:kuhn_poker", {"lr": 0.03, "eval_opponent": None}, seed=s) for s in (0, 1)
    ]
    for steps, each in zip((500, 4000), made, strict=True):
        each.fit(steps)
    return [each.agent for each in made]


def test_a_mixtures_exploitability_is_openspiels(poker_agents):
    game, tables = pyspiel.load_game("kuhn_poker"), []
    for agent in poker_agents:
        tables.append(table := policy.TabularPolicy(game))
        for row, state in zip(table.action_probability_array, table.states, strict=True):
            seen, seat = state.information_state_tensor(), state.current_player()
            row[:] = agent.probabilities(seen, mask=[True, True], seat=seat)
    blended = policy_aggregator.PolicyAggregator(game).aggregate(
        [0, 1], [tables] * 2, [[0.3, 0.7]] * 2
    )
    found = randori.exploit("openspiel:kuhn_poker", Mixture(poker_agents, [0.3, 0.7], [False] * 2))
    assert found.exact
    assert found.exploitability == pytest.approx(
        exploitability.exploitability(game, blended), abs=1e-6
    )


def test_a_mixture_stays_one_member_for_an_episode(poker_agents):
    mixed, seen, mask = (
        Mixture(poker_agents, [0.25, 0.75], [False] * 2),
        np.eye(11)[2],
        [True, True],
    )
    own = [agent.probabilities(seen, mask=mask) for agent in poker_agents]
    assert mixed.probabilities(seen, mask=mask) == pytest.approx(0.25 * own[0] + 0.75 * own[1])
    mixed.seed(0)
    memories = [mixed.act(seen, mask=mask)[1] for _ in range(200)]
    assert np.mean(memories) == pytest.approx(1.75, abs=0.1)
    for memory in memories[:10]:
        assert mixed.act(seen, memory, mask)[1] == memory
        assert mixed.probabilities(seen, memory, mask) == pytest.approx(own[int(memory[0]) - 1])
    assert mixed.value(seen, memories[0]) == poker_agents[int(memories[0][0]) - 1].value(seen)
    with pytest.raises(randori.UsageError, match="`memory` must be"):
        mixed.act(seen, [7], mask)
