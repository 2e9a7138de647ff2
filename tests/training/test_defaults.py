"""A new run's defaults follow from what can be seen of its task."""

import functools
import json
import tomllib
from pathlib import Path

import gymnasium
import pytest
from fake_games import DicedNim, Nim, Tug
from helpers import ROOT

import randori
from randori.envs.builtin.board_games import Connect4
from randori.training.defaults import describe


def chosen(algorithm, env, config=None, **options):
    with randori.Trainer(algorithm, env, config, **options) as trainer:
        return trainer.config


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_a_task_gets_the_same_under_any_name(name):
    named = chosen("ppo", name)
    assert chosen("ppo", functools.partial(gymnasium.make, name)) == named
    assert chosen("ppo", name.lower().removesuffix("-v1")) == named


def test_a_game_gets_the_same_under_any_name():
    assert chosen("alphazero", type("Mine", (Connect4,), {})) == chosen("alphazero", "connect4")


def test_the_horizon_follows_the_time_limit():
    limits = ({"max_episode_steps": each} for each in (50, 400, 10_000))
    gammas = [chosen("ppo", "cartpole", env_args=each)["gamma"] for each in limits]
    assert gammas == [0.99, 0.995, 0.998]


@pytest.mark.parametrize("algorithm", ["alphazero", "muzero"])
@pytest.mark.parametrize("opponent", [None, "random"])
def test_a_board_games_agent_plays_with_a_larger_search_than_it_trains_with(algorithm, opponent):
    config = chosen(algorithm, Nim, opponent=opponent)
    assert (config["envs"], config["simulations"], config["play_simulations"]) == (256, 16, 600)


def test_dice_bring_one_step_returns():
    assert [chosen("alphazero", game)["td_steps"] for game in (Nim, DicedNim)] == [5, 1]


def test_an_instance_keeps_its_one_copy():
    assert chosen("muzero", Nim())["envs"] == 1


def test_what_the_user_gives_wins_and_the_rest_is_recorded_with_its_reason():
    config = chosen("ppo", "cartpole", {"lr": 0.1}, out="run")
    assert config["lr"] == 0.1
    assert json.loads(Path("run/run.json").read_text())["defaults"] == [
        {
            "reason": "discrete actions",
            "values": {
                "rollout": 64,
                "minibatch": 128,
                "max_kl": 0.05,
                "whole_episodes": True,
                "gae_lambda": 0.92,
            },
        },
        {"reason": "episodes of up to 500 steps", "values": {"gamma": 0.996}},
    ]


def test_a_resumed_run_keeps_what_was_chosen_for_its_first_task():
    with randori.Trainer("ppo", "cartpole", out="run") as first:
        first.save()
    with randori.Trainer.resume("run", env_args={"max_episode_steps": 50}) as second:
        assert second.config["gamma"] == 0.996


class Shaped(Nim):
    reward_components = ("taken", "left")

    def __init__(self, weights=None):
        super().__init__()
        self.suggested_reward_weights = weights or {"taken": 0.5, "reward": 1}


def test_a_game_may_suggest_its_reward_shaping():
    def weights(config=None):
        return chosen("ppo", Shaped, config)["reward_weights"]

    assert weights() == {"taken": 0.5, "reward": 1}
    assert weights({"reward_weights.left": 2}) == {"taken": 0.5, "reward": 1, "left": 2}
    assert weights({"reward_weights": {}}) == {}
    with pytest.raises(randori.UsageError, match="`suggested_reward_weights` must be a dict"):
        chosen("ppo", Shaped, env_args={"weights": {"kept": 1}})


@pytest.mark.parametrize("env", ["rps", "openspiel:kuhn_poker", "skirmish"])
def test_hidden_or_simultaneous_self_play_is_regularised_but_a_best_response_is_not(env):
    assert chosen("ppo", env)["magnet_weight"] > 0
    assert chosen("ppo", env, opponent="random")["magnet_weight"] == 0


@pytest.mark.parametrize("env", [Nim, DicedNim, "openspiel:tiny_hanabi", lambda: Tug(allies=True)])
def test_open_games_and_partners_need_no_regularisation(env):
    assert chosen("ppo", env)["magnet_weight"] == 0


def test_a_final_reward_is_not_discounted_where_that_would_move_the_equilibrium():
    assert chosen("ppo", "openspiel:leduc_poker")["gamma"] == 1


def test_a_clone_has_the_network_and_horizon_of_the_run_that_will_follow_it():
    clone, run = chosen("bc", "connect4", {"teacher": "random"}), chosen("ppo", "connect4")
    assert all(clone[name] == run[name] for name in ("hidden", "activation", "gamma"))


def test_a_vector_environments_time_limit_counts():
    vector = gymnasium.make_vec("CartPole-v1", 2, "sync")
    assert chosen("ppo", vector)["gamma"] == chosen("ppo", "CartPole-v1")["gamma"]


@pytest.mark.parametrize(
    ("name", "algorithm", "env"),
    [
        ("traffic", "ppo", "traffic"),
        ("two_step", "qmix", "two-step"),
        ("dots_and_boxes", "muzero", "openspiel:dots_and_boxes"),
    ],
)
def test_the_tuned_configs_in_the_examples_suit_their_tasks(name, algorithm, env):
    path = ROOT / f"examples/{name}.toml"
    assert tomllib.loads(path.read_text()).items() <= chosen(algorithm, env, path).items()


class Lengthening(gymnasium.Env):
    """Its first episodes last 20 steps, as if the agent always failed there, and later ones 50."""

    observation_space, action_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(2)
    total = 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 20 if self.total < 100 else 50
        return 0, {}

    def step(self, action):
        self.total += 1
        self.left -= 1
        return 0, float(action), self.left == 0, False, {}


def test_a_shortened_horizon_is_restored_when_episodes_grow_longer():
    gammas = []
    with randori.Trainer("ppo", Lengthening, {"envs": 4}) as trainer:
        for _ in range(6):
            trainer.train()
            gammas.append(trainer.config["gamma"])
    assert gammas == [0.998, 0.97, 0.97, 0.998, 0.998, 0.998]


def test_choices_with_one_reason_share_a_sentence():
    recorded = [{"reason": "a board game", "values": each} for each in ({"envs": 8}, {"gamma": 1})]
    assert describe(recorded) == ["Chose for a board game: envs=8, gamma=1"]


def test_a_short_run_of_self_play_gets_a_weak_magnet_but_keeps_what_was_given():
    game, given = "openspiel:kuhn_poker", {"magnet_lag": 100_000, "envs": 4}
    assert chosen("ppo", game, given)["magnet_weight"] == 1
    assert chosen("ppo", game, given, limits={"steps": 10**6})["magnet_weight"] == 1
    assert chosen("ppo", game, {"magnet_weight": 3}, limits={"steps": 10})["magnet_weight"] == 3
    early = chosen("ppo", game, given, limits={"steps": 10})
    assert (early["magnet_weight"], early["magnet_lag"]) == (0.2, 100_000)
    with randori.Trainer("ppo", game, given, out="run") as trainer:
        trainer.fit(10)
    with randori.Trainer.resume("run") as resumed:
        assert resumed.config == early


def test_a_short_run_keeps_what_was_given_if_it_is_resumed_before_any_checkpoint():
    given = {"envs": 4, "gae_lambda": 0.7, "lr": 1e-4}
    first = chosen("ppo", "openspiel:kuhn_poker", given, limits={"steps": 1000}, out="run")
    with randori.Trainer.resume("run") as resumed:
        assert resumed.config == first
    assert (first["gae_lambda"], first["magnet_weight"]) == (0.7, 0.2)


def test_a_short_run_that_is_lengthened_gets_a_long_runs_defaults_but_keeps_later_changes():
    game, given = "openspiel:kuhn_poker", {"envs": 4, "gae_lambda": 0.7}
    long = chosen("ppo", game, given, limits={"steps": 10**7})
    with randori.Trainer("ppo", game, given, out="run") as trainer:
        trainer.fit(10)
    changes = {"value_weight": 0.3, "magnet_weight": 0.2}  # The second is a short run's own.
    with randori.Trainer.resume("run", changes) as resumed:
        resumed.fit(10**7, updates=1)
        assert resumed.config == long | changes


def test_a_short_run_stays_short_if_only_its_schedules_grow_long():
    with randori.Trainer("ppo", "openspiel:kuhn_poker", {"envs": 4}, out="run") as trainer:
        for steps in range(100, 501, 100):
            trainer.fit(steps)
        assert trainer.config["schedule_steps"] >= 10**6
        trainer.fit(seconds=0.01)
        assert trainer.config["magnet_weight"] == 0.2


def test_a_choice_that_a_later_one_replaced_is_not_described():
    values = {"first": {"lr": 1, "envs": 8}, "second": {"gamma": 1}, "last": {"lr": 2, "gamma": 0}}
    recorded = [{"reason": reason, "values": each} for reason, each in values.items()]
    assert describe(recorded) == ["Chose for first: envs=8", "Chose for last: lr=2, gamma=0"]
