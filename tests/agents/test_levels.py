import pickle

import numpy as np
import pytest
from fake_games import Cycling
from helpers import as_json, run

import randori
from randori.agents.levels import agent_with_options
from randori.agents.mixture import Mixture
from randori.agents.options import PlayerOptions, split_options
from randori.registry.players import find_player

START = {"observation": np.zeros((2, 3, 3)), "mask": np.arange(9) > 1}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("levels")
    small = {"hidden": [32], "eval_opponent": None, "envs": 32, "tensorboard": False}
    for name, steps in ("ppo", 10_000), ("alphazero", 2000):
        with randori.Trainer(name, "tictactoe", small, out=folder / name) as trainer:
            trainer.fit(steps)
    return {name: str(folder / name) for name in ("ppo", "alphazero")}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("strength=1.5", "from 0 to 1"),
        ("strength=0,5", "not key=value"),
        ("strength=nan", "from 0 to 1"),
        ("strenght=1", "Did you mean 'strength'"),
        ("strength=1,strength=0", "twice"),
        ("greedy=1", "true or false"),
        ("greedy=true,temperature=1", "only one"),
        ("simulations=1e9", "100,000"),
        ("simulations=10", "mcts:1000"),
    ],
)
def test_a_bad_option_is_named(options, words):
    done = run(f"eval tictactoe mcts:5@{options}")
    assert (done.exit_code, words in done.stderr) == (2, True), done.stderr


def test_a_path_may_hold_an_at_sign(tmp_path):
    (tmp_path / "a@lr=1").mkdir()
    assert split_options("a@lr=1") == ("a@lr=1", "")
    assert split_options("me@host=1/run") == ("me@host=1/run", "")
    assert split_options("a@lr=1@strength=0") == ("a@lr=1", "@strength=0")


def test_a_temperature_raises_the_probabilities_to_a_power(runs):
    own = randori.load(runs["ppo"]).probabilities(**START)
    cooled = randori.load(runs["ppo"] + "@temperature=0.5").probabilities(**START)
    np.testing.assert_allclose(cooled, own**2 / np.sum(own**2), rtol=1e-6)


@pytest.mark.parametrize("name", ["ppo", "alphazero"])
def test_strength_goes_from_uniform_to_the_players_own_and_keeps_to_legal_moves(name, runs):
    def probs(strength):
        return randori.load(f"{runs[name]}@strength={strength}").probabilities(**START)

    np.testing.assert_allclose(probs(0), START["mask"] / 7)
    np.testing.assert_array_equal(probs(1), randori.load(runs[name]).probabilities(**START))
    best = [probs(strength).max() for strength in (0.1, 0.4, 0.7)]
    assert (best, probs(0.4)[:2].tolist()) == (sorted(best), [0, 0])


def test_a_weak_level_prefers_the_same_moves_as_the_player(runs):
    own = randori.load(runs["ppo"]).probabilities(**START)
    weak = randori.load(runs["ppo"] + "@strength=0.3").probabilities(**START)
    assert np.argsort(own).tolist() == np.argsort(weak).tolist()


def test_two_levels_of_one_player_meet():
    found = as_json("arena tictactoe mcts:200@strength=0.2 mcts:200 --games 60")
    (pair,) = found["pairs"]
    assert pair["a"] == "mcts:200@strength=0.2"
    assert pair["losses"] > 30 > pair["wins"]


def test_a_temperature_varies_the_games_of_an_agent_that_would_repeat_one(runs):
    def distinct(player):
        randori.record("tictactoe", player, episodes=20, out="g.csv", opening=0, overwrite=True)
        with open("g.csv") as file:  # noqa: PTH123
            return len({line.partition(",")[0] for line in file}) - 1

    assert distinct(runs["alphazero"]) == 1 < distinct(runs["alphazero"] + "@temperature=1") - 5


def test_a_players_own_options_override_the_commands(runs):
    spec = find_player(runs["alphazero"] + "@simulations=3,greedy=false").searching(50)
    assert (spec.agent.simulations, spec.seat(None, greedy=True).greedy) == (3, False)


def test_options_reach_another_process_and_a_runs_copy_of_its_opponent(runs, trainer):
    name = runs["alphazero"] + "@strength=0.5,simulations=9"
    sent = pickle.loads(pickle.dumps(find_player(name)))
    assert (sent.agent.options.strength, sent.agent.simulations) == (0.5, 9)
    first = trainer("tictactoe", opponent=name)
    first.train()
    first.close()
    with randori.Trainer.resume(first.run) as resumed:
        assert resumed._loop.setup._worker_spec.opponent.agent.options.strength == 0.5


def test_a_loaded_agent_is_greedy_if_its_name_says_so(trainer):
    made = trainer("pendulum")
    made.train()
    made.save()
    expected = made.agent.act([1, 0, 0], greedy=True)[0]
    assert randori.load(f"{made.run}@greedy=true").act([1, 0, 0])[0] == expected
    with pytest.raises(randori.UsageError, match="Discrete"):
        randori.load(f"{made.run}@strength=0.5")


def test_a_mixture_weakens_each_member_and_a_class_is_asked_once_a_move(runs):
    mixture = Mixture([randori.load(runs["ppo"])] * 2, [1, 1], [False] * 2)
    weak = agent_with_options(mixture, PlayerOptions(strength=0))
    np.testing.assert_allclose(weak.probabilities(**START), START["mask"] / 7)
    cold = find_player(Cycling).with_options(PlayerOptions(temperature=1))
    returns = [randori.evaluate("rps", p, opponent="random").returns for p in (Cycling, cold)]
    assert returns[0] == returns[1]


def test_the_exact_exploitability_of_strength_0_is_that_of_random(runs):
    found = [randori.exploit("tictactoe", p) for p in ("random", runs["ppo"] + "@strength=0")]
    assert found[1].exact
    assert found[1].exploitability == pytest.approx(found[0].exploitability)
