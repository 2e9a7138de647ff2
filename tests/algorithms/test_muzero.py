"""MuZero and AlphaZero in training."""

import fake_games
import numpy as np
import pytest
from fake_envs import Forever, Match
from fake_user_code import Anything, Recall, Spot
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from helpers import assert_same_run, flat_weights, metric_lines

import randori
from randori import UsageError

BOTH = pytest.mark.parametrize("algorithm", ["muzero", "alphazero"])
TINY = {"envs": 8, "simulations": 4, "replay_fill": 50, "minibatch": 16, "eval_opponent": None}
TINY |= {"updates_per_step": 0.03}
LAGGING = {"reanalyse_values": True, "target_updates": 4}
RESNET = {"architecture": "resnet", "channels": 2}
QUICK = TINY | {"hidden": [32], "minibatch": 64, "updates_per_step": 0.1, "lr": 0.01}


@pytest.mark.slow
def test_self_play_learns_tictactoe_and_shows_its_strength_by_side(trainer):
    config = {"hidden": [128, 64], "rollout": 8, "schedule_steps": 40_000, "eval_steps": 20_000}
    config |= {"play_search": "puct", "play_simulations": 100}
    training = trainer("tictactoe", config, "muzero")
    result = training.fit(40_000)
    assert randori.exploit("tictactoe", training.agent).exploitability == 0
    bare = randori.evaluate("tictactoe", training.agent, opponent="random", simulations=0)
    assert bare.return_mean > 0.6
    shown = [line["evaluation"] for line in metric_lines(training.run) if line["evaluation"]]
    assert len(shown[-1]["seat_returns"]) == 2
    assert min(shown[-1]["seat_returns"]) > 0.6
    assert result["replay_games"] == result["episodes"]  # So none came from those tests.


@pytest.mark.slow
@pytest.mark.parametrize("scale", [0.01, 1000])
def test_it_learns_at_any_scale_of_reward_and_gives_values_in_those_units(scale, trainer):
    config = {"hidden": [32], "unroll": 1, "eval_opponent": None}
    training = trainer(Match, config, "muzero", env_args={"scale": scale, "offset": 1000.0})
    training.fit(5000)
    agent = randori.load(training.run)
    assert [agent.act([1000.0 + cue])[0] for cue in (-1, 0, 1)] == [-1, 0, 1]
    assert agent.search([1000.0]).value == pytest.approx(scale, rel=0.1)
    assert 0.7 < agent.value([1000.0]) / scale < 1.05  # That of its play in training.


@pytest.mark.slow
def test_puct_with_sgd_and_priorities_learns(trainer):
    config = {"search": "puct", "simulations": 8, "temperature": [1, 0.2], "schedule_steps": 2000}
    config |= {"optimiser": "sgd", "lr": 0.03, "priority_power": 0.5, "unroll": 1, "window": 0}
    result = trainer(Match, QUICK | config, "muzero").fit(2500)
    assert (result["return_mean"] > 0.9, result["temperature"]) == (True, 0.2)


@pytest.mark.slow
@pytest.mark.parametrize(("both", "value"), [(False, 10), (True, None)])
def test_a_time_limit_is_no_ending(both, value, trainer):
    config = QUICK | {"gamma": 0.9, "unroll": 1, "target_updates": 10, "lr": [0.02, 0.002]}
    training = trainer(
        Forever, config | {"schedule_steps": 3000}, "muzero", env_args={"both": both}
    )
    training.fit(3000)
    ending = np.mean([sum(0.9**step for step in range(left)) for left in range(1, 6)])
    assert training.agent.value([1.0]) == pytest.approx(value or ending, rel=0.1)


@pytest.mark.slow
def test_the_scale_grows_to_hold_returns_that_no_one_game_shows(trainer):
    config = QUICK | {"gamma": 0.9, "unroll": 1, "target_updates": 10, "lr": [0.02, 0.002]}
    with trainer(Forever, config | {"schedule_steps": 3000, "max_value": 5}, "muzero") as first:
        first.train()  # A game's own five rewards come to 4.1.
    with randori.Trainer.resume(first.run, {"max_value": None}) as second:
        assert second.fit(3000)["clipped_share"] == 0
        assert second.agent.value([1.0]) == pytest.approx(10, rel=0.1)


def test_a_resumed_run_takes_a_new_scale_and_can_drop_its_priorities(trainer):
    with trainer("cartpole", TINY | {"max_value": 5, "priority_power": 1}, "muzero") as first:
        assert first.fit(iterations=4)["clipped_share"] > 0
    with randori.Trainer.resume(first.run, {"max_value": 500, "priority_power": 0}) as second:
        assert second.train()["clipped_share"] == 0
        assert set(second._loop.setup.learner.replay.state()["priorities"]) <= {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "least"), [({"random_share": 0.6}, 0.47), ({"opening": 2}, 0.8)]
)
def test_values_allow_for_random_moves_but_not_for_a_random_opening(setting, least, trainer):
    config = {"unroll": 1, "temperature": 0, "lr": [0.01, 0.001], "schedule_steps": 3000}
    training = trainer(Match, QUICK | config | setting, "muzero")
    training.fit(3000)
    assert least < training.agent.value([0.0]) < least + 0.22  # Either way, play earns about 0.6.


@pytest.mark.slow
def test_stacked_frames_give_it_a_memory(trainer):
    arguments = {"length": 3, "where": "info"}
    training = trainer(Recall, QUICK | {"frames": 3, "unroll": 2}, "muzero", env_args=arguments)
    training.fit(3000)
    assert randori.evaluate(Recall, training.run, env_args=arguments).return_mean == 1


@pytest.mark.slow
def test_a_residual_network_learns_from_pictures(trainer):
    config = TINY | RESNET | {"channels": 4, "unroll": 1, "minibatch": 32, "updates_per_step": 0.1}
    training = trainer(Spot, config | {"lr": 0.003}, "muzero", env_args={"side": 8})
    training.fit(1500)
    assert randori.evaluate(Spot, training.run, env_args={"side": 8}).return_mean > 0.9


class ExtraTurnGame(randori.Game):
    """Action 1 earns the first seat a second turn. Whoever has that turn wins by 1, or loses."""

    actions = 2
    perfect_information = True

    def reset(self):
        self.seat = self.turns = 0
        return [0]

    def legal_actions(self):
        return [0, 1]

    def to_move(self):
        return self.seat

    def step(self, action):
        self.turns += 1
        if self.turns == 1:
            self.seat = 1 - action
            return [1], [0, 0], False
        won = (1 - 2 * self.seat) * (2 * action - 1)
        return [1], [won, -won], True


@pytest.mark.slow
@BOTH
def test_values_follow_the_mover_when_a_seat_moves_twice_and_the_seat_is_told(algorithm, trainer):
    training = trainer(
        ExtraTurnGame, QUICK | {"gamma": 1, "opening": 2, "simulations": 8}, algorithm
    )
    training.fit(2500)
    agent, both = training.agent, [1, 1]
    assert [agent.value([1], seat=seat) for seat in (0, 1)] == pytest.approx([1, 1], abs=0.25)
    assert agent.act([0], mask=both, greedy=True)[0] == 1
    if algorithm == "muzero":
        result = agent.search([0], mask=both)
        assert (result.principal_line, result.depth) == ([1, 1], 2)  # It foresees the end too.
        assert result.value == pytest.approx(1, abs=0.25)


class MirroredGame(randori.Game):
    """The seat must name the lit cell. Only the left one is ever lit."""

    actions, seats = 2, 1

    def reset(self):
        return [1, 0]

    def legal_actions(self):
        return [0, 1]

    def to_move(self):
        return 0

    def step(self, action):
        return [0, 0], [action == 0], True

    def symmetries(self):
        return [([1, 0], [1, 0])]


@pytest.mark.slow
def test_symmetries_teach_positions_that_play_never_reached(trainer):
    config = QUICK | {"unroll": 1, "normalise_observations": False}
    training = trainer(MirroredGame, config, "muzero")
    training.fit(1000)
    for cell, seen in enumerate(np.eye(2)):
        assert training.agent.with_simulations(0).probabilities(seen, mask=[1, 1])[cell] > 0.9


class StepCountingNim(fake_games.Nim):
    steps = 0

    def step(self, action):
        StepCountingNim.steps += 1
        return super().step(action)


@pytest.mark.parametrize(("algorithm", "consults"), [("muzero", False), ("alphazero", True)])
def test_only_alphazero_consults_the_rules(algorithm, consults, trainer):
    training = trainer(StepCountingNim, TINY, algorithm)
    training.train()
    StepCountingNim.steps = 0
    training.train()
    assert StepCountingNim.steps > 2 * 8 * 16 if consults else StepCountingNim.steps == 8 * 16


@pytest.mark.slow
def test_alphazero_plans_in_snapshots_and_leaves_the_real_episodes_alone(trainer):
    training = trainer("corridor", QUICK | {"simulations": 16, "gamma": 0.9}, "alphazero")
    training.fit(2000)
    searched, best = (randori.evaluate("corridor", each) for each in (training.run, "expert"))
    assert searched.returns == best.returns


@BOTH
@pytest.mark.parametrize("env", ["openspiel:pig(winscore=10)", "traffic"])
def test_chance_is_accepted(algorithm, env, trainer):
    result = trainer(env, TINY | {"sequence": 8}, algorithm).fit(iterations=3)
    assert np.isfinite(result["value_loss"])


@BOTH
def test_a_game_with_dice_trains_with_the_defaults_for_chance(algorithm, trainer):
    training = trainer(fake_games.DicedNim, TINY, algorithm)
    assert training.fit(iterations=2)["updates"]
    assert (training.config["td_steps"], training.config["reanalyse_values"]) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "actions",
    [MultiDiscrete([2, 3], start=[5, -1]), Dict(a=MultiBinary(2), b=Discrete(2, start=3))],
)
def test_actions_of_several_parts_are_flattened(actions, trainer):
    seen = Dict(cell=Discrete(3), image=Box(0, 255, (8, 8, 3), np.uint8))
    training = trainer(lambda: Anything(seen, actions), TINY | {"frames": 2}, "muzero")
    training.fit(iterations=2)
    result = training.agent.search(seen.sample())
    assert all(actions.contains(action) for action in result.principal_line)
    assert (len(result.visits), result.visits.sum()) == (6 if actions.shape else 8, 16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "config"),
    [
        ("muzero", "tictactoe", {"priority_power": 0.5, "replay_games": 30, **LAGGING}),
        ("muzero", "tictactoe", {"reanalyse_share": 0.5, "reanalyse_on": "games"}),
        ("alphazero", "connect4", {"search": "puct", "optimiser": "sgd", **RESNET}),
        ("alphazero", "traffic", {"sequence": 4}),
    ],
)
def test_a_split_run_equals_an_unbroken_one(algorithm, env, config, trainer):
    config = TINY | {"rollout": 13} | config
    assert trainer(env, config, algorithm, out="whole").fit(iterations=6)["updates"] > 10
    with trainer(env, config, algorithm, out="split") as first:
        assert first.fit(iterations=3)["updates"]
    with randori.Trainer.resume("split") as second:
        second.fit(iterations=6)
    assert_same_run("whole", "split")


@pytest.mark.slow
@pytest.mark.parametrize("where", ["learner", "batches", "games"])
def test_it_waits_for_the_replay_and_then_holds_its_ratio_and_shares(where, trainer):
    config = {"replay_fill": 300, "updates_per_step": 1 / 16, "reanalyse_share": 0.25}
    config |= {"reanalyse_on": where, "reanalyse_values": True}
    training = trainer("tictactoe", TINY | config, "muzero")
    results = [training.train() for _ in range(5)]
    assert [result["updates"] for result in results] == [0, 0, 24, 32, 40]
    assert (results[1]["policy_loss"], results[4]["updates_per_step"]) == (None, 1 / 16)
    shares = [results[4][f"{name}_share"] for name in ("researched", "served")]
    assert shares == [0.25, where == "batches"]
    assert 0 < results[4]["reanalysed_share"] < 1  # The other returns reach the game's end.


def test_against_a_fixed_opponent_it_learns_policies_for_its_own_seat_alone(trainer):
    fixed = trainer("tictactoe", TINY, "alphazero", out="fixed")
    fixed.fit(iterations=1)
    training = trainer("tictactoe", TINY | {"seats": [1]}, "muzero", opponent="fixed")
    assert list(training.fit(iterations=2)["seats"]) == ["1"]
    replay = training._loop.setup.learner.replay
    rows = replay.read(np.arange(replay.end))
    assert rows["policy"].any(axis=1).tolist() == (rows["sight"]["seat"] == 1).tolist()


@pytest.mark.slow
def test_init_takes_only_an_agent_of_the_same_algorithm(trainer):
    first = trainer("tictactoe", TINY, "muzero", out="first")
    first.fit(iterations=2)
    second = trainer("tictactoe", TINY | {"lr": 1e-12}, "muzero", init="first")
    second.fit(iterations=2)
    assert flat_weights(second.agent) == pytest.approx(flat_weights(first.agent), abs=1e-6)
    trainer("tictactoe", out="policy").fit(iterations=1)
    for algorithm, source in (("alphazero", "first"), ("ppo", "first"), ("muzero", "policy")):
        with pytest.raises(UsageError, match=r"(same|own) algorithm"):
            trainer("tictactoe", None, algorithm, init=source)


def test_the_defaults_of_self_play_leave_the_form_of_a_starting_agent_alone(trainer):
    first = trainer(fake_games.Nim, TINY | {"latent": 3}, "muzero", out="first")
    first.fit(iterations=1)
    config = trainer(fake_games.Nim, None, "muzero", init="first").config
    assert (config["latent"], config["bins"], config["consistency_weight"]) == (3, 11, 55)


@pytest.mark.slow
def test_a_hundred_thousand_short_games_stay_within_the_bytes(trainer):
    config = {"envs": 2000, "simulations": 2, "updates_per_step": 1e-4, "replay_games": 10**6}
    config |= {"replay_megabytes": 0.5, "rollout": 50, "unroll": 1}
    result = trainer("cartpole", config, "muzero", env_args={"max_episode_steps": 1}).train()
    assert (result["episodes"], round(result["replay_megabytes"], 2)) == (100_000, 0.5)


def spaced(observations, actions):
    return lambda: Anything(observations, actions)


@pytest.mark.parametrize(
    ("algorithm", "env", "config", "message"),
    [
        ("muzero", "pendulum", {}, "are continuous. Use `ppo`"),
        ("muzero", "rps", {}, "at once.*Use `ppo`"),
        ("alphazero", "openspiel:kuhn_poker", {}, "hides information.*Use `ppo`"),
        ("alphazero", "CartPole-v1", {}, "rules or snapshots.*Use `muzero`"),
        ("muzero", spaced(Discrete(2), MultiBinary(11)), {}, "2,048 actions.*1,024 at most"),
        ("muzero", Spot, {"replay_megabytes": 0.1}, "Raise `replay_megabytes`"),
        ("muzero", "cartpole", {"architecture": "resnet"}, "planes or an image"),
        ("muzero", "cartpole", {"bins": 4}, "must be odd"),
        ("muzero", "cartpole", {"latent": 1}, "0 or at least 3"),
        ("alphazero", "tictactoe", {"reanalyse_on": "games"}, "needs `muzero`"),
        ("muzero", "tictactoe", {"seats": [0]}, "Give `opponent=`"),
    ],
)
def test_what_cannot_work_is_refused_before_it_starts(algorithm, env, config, message, trainer):
    with pytest.raises(UsageError, match=message):
        trainer(env, config, algorithm)


def test_moves_at_once_that_show_only_in_play_are_refused_there(trainer):
    with pytest.raises(UsageError, match=r"at once.*Use `ppo`"):
        trainer(fake_games.Pair, None, "muzero").train()
