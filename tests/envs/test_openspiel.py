import fake_games
import numpy as np
import pyspiel
import pytest
from helpers import assert_same_run

import randori
from randori import UsageError
from randori.agents.player import NamedPlayer
from randori.collect.runner import EnvRunner
from randori.envs.adapters.openspiel_tree import TreeGame
from randori.players.scripts import RandomPlayer
from randori.registry.environments import opened


def live_state(env):
    return env.position(0)._state if isinstance(env, TreeGame) else env.matches[0]._state


@pytest.mark.parametrize(
    "name",
    [
        "kuhn_poker(players=3)",  # Chance, hidden information, three seats.
        "leduc_poker",
        "dots_and_boxes",  # Extra turns.
        "goofspiel(num_cards=4)",  # Simultaneous moves.
        "pig(winscore=10)",
        "2048",  # One seat, which is paid along the way.
        "blackjack",
    ],
)
def test_every_step_is_what_the_game_itself_shows_and_pays(name):
    with opened(f"openspiel:{name}", 1, {}) as env:
        table, game = (
            EnvRunner(env, [NamedPlayer("random", RandomPlayer(env))]),
            pyspiel.load_game(name),
        )
        informed = game.get_type().provides_information_state_tensor
        for seed in range(5):
            table.reset(seed)
            env.stop_restarting()
            paid = 0
            while not table.step.finished[0]:
                state, step = live_state(env), table.step
                assert not state.is_chance_node()
                for seat in range(game.num_players()):
                    legal = [] if state.is_terminal() else state.legal_actions(seat)
                    assert step.acting[0, seat] == bool(legal)
                    if legal:
                        seen = (
                            state.information_state_tensor if informed else state.observation_tensor
                        )(seat)
                        np.testing.assert_allclose(step.observations[0][0, seat].ravel(), seen)
                        assert np.flatnonzero(step.masks[0][0, seat]).tolist() == legal
                table.choose()
                paid = paid + table.advance().rewards[0]
            state = live_state(env)
            assert state.is_terminal()
            np.testing.assert_allclose(paid, state.returns())


@pytest.mark.parametrize(
    ("name", "listed"),
    [("leduc_poker", True), ("tiny_hanabi", True), ("tic_tac_toe", False), ("matrix_rps", False)],
)
def test_only_a_small_game_in_turns_is_listed(name, listed):
    with opened(f"openspiel:{name}", 1, {}) as env:
        assert isinstance(env, TreeGame) == listed


def test_a_listed_game_draws_chance_with_its_odds():
    with opened("openspiel:leduc_poker", 6000, {}) as env:
        EnvRunner(env, [NamedPlayer("random", RandomPlayer(env))]).reset(0)
        deals = [tuple(env.position(copy)._state.history()) for copy in range(env.copies)]
    _, counts = np.unique(deals, axis=0, return_counts=True)
    assert counts == pytest.approx([200] * 30, abs=50)


def test_the_opening_chance_nodes_come_from_the_seed_before_anyone_observes():
    def deals(seed):
        seen = []

        def note(observation, legal):
            seen.append(observation[2:5].tolist())
            return 0

        randori.evaluate("openspiel:kuhn_poker", note, episodes=60, seed=seed)
        return seen

    first = deals(0)
    assert first == deals(0) != deals(1)
    assert {tuple(card) for card in first} == {(1, 0, 0), (0, 1, 0), (0, 0, 1)}


def test_random_play_has_kuhn_pokers_known_value():
    found = randori.evaluate("openspiel:kuhn_poker", "random", episodes=5000)
    assert found.seat_returns == pytest.approx([0.125, -0.125], abs=0.05)


def test_the_network_is_told_the_seat_where_the_tensor_is_the_same(trainer):
    state = pyspiel.load_game("pig(winscore=10)").new_initial_state()
    assert state.observation_tensor(0) == state.observation_tensor(1)
    training = trainer("openspiel:pig", {"lr": 0.01}, env_args={"winscore": 10})
    training.fit(2000)
    seen = np.reshape(state.observation_tensor(0), training.agent.group.observation_space.shape)
    assert training.agent.value(seen, seat=0) != training.agent.value(seen, seat=1)


@pytest.mark.parametrize(
    "env", ["openspiel:leduc_poker", "openspiel:goofspiel(num_cards=3)", fake_games.DicedNim]
)
def test_a_split_run_equals_an_unbroken_one(env, trainer):
    config = {"envs": 4, "rollout": 5}
    trainer(env, config, out="whole").fit(iterations=6)
    with trainer(env, config, out="split") as first:
        first.fit(iterations=3)
    with randori.Trainer.resume("split") as second:
        second.fit(iterations=6)
    assert_same_run("whole", "split")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("coin_game", "coin_game has no tensors"),
        ("mfg_crowd_modelling", "mean-field"),
        ("kuhn_pokr", "Did you mean 'kuhn_poker'"),
        ("pig(sides=3)", "Unknown parameter 'sides'"),
    ],
)
def test_a_game_that_cannot_be_played_is_refused_by_name(name, message):
    with pytest.raises(UsageError, match=message):
        randori.evaluate(f"openspiel:{name}", "random")


def test_a_loaded_game_or_its_factory_will_do():
    game = pyspiel.load_game("tic_tac_toe")
    for env in (game, lambda: game):
        assert randori.evaluate(env, fake_games.lowest, episodes=2, opening=0).seat_returns == [
            1,
            -1,
        ]
