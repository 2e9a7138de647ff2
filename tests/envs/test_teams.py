import functools
import json
from pathlib import Path

import fake_games
import gymnasium
import numpy as np
import pytest
from fake_games import Tug, Visitors
from fake_team_envs import Lottery, Shifts, Treadmill
from gymnasium.spaces import Box, Discrete
from helpers import as_json

import randori
from randori.agents.mixture import Mixture
from randori.agents.multi_policy import MultiPolicyAgent
from randori.agents.player import NamedPlayer
from randori.agents.policy_agent import PolicyAgent
from randori.algorithms.ppo import PPOSettings
from randori.collect.runner import EnvRunner
from randori.envs.adapters.calls import attribute_of
from randori.envs.env import SeatGroup
from randori.envs.teams import Slots, teamed
from randori.evaluation.env_check import examine
from randori.registry import environments

PULLING = [[0, 2], [1, 3]]


def layout_of(env, **arguments):
    with environments.opened(env, 1, arguments) as opened:
        return opened.layout


def test_seats_are_named_by_number_or_by_name():
    assert teamed(layout_of(Shifts), [["c", 0], ["b"]]).teams == ((0, 2), (1,))


@pytest.mark.parametrize("algorithm", ["qmix", "mappo"])
@pytest.mark.parametrize(
    ("teams", "words"),
    [
        ([[0, 1]], r"misses seat 2 \('c'\)"),
        ([[0, 1], ["b", 2]], r"repeats seat 1 \('b'\)"),
        ([[0, 0, 1, 2]], r"repeats seat 0"),
        ([[0, 1, 2, 3]], "has seat 3, and seats go from 0 to 2"),
        ([[0, 1, "C "]], "Unknown seat in `teams`: 'C '. Did you mean 'c'"),
        ([[0, 1, 2], []], "a team with no seat"),
        ([0, 1, 2], "a list of seats for each team"),
        ([[0, 1.5, True]], "a number or a name"),
    ],
)
def test_a_bad_grouping_is_refused_by_name_before_a_run_is_made(
    algorithm, teams, words, trainer, tmp_path
):
    with pytest.raises(randori.UsageError, match=words):
        trainer(Shifts, {"teams": teams}, algorithm)
    assert not list(tmp_path.iterdir())


def test_an_environment_may_declare_its_teams_and_any_other_use_of_the_name_is_ignored():
    def declaring(teams):
        return type("Declared", (Shifts,), {"teams": teams})

    assert layout_of(declaring({"x": ["a", "c"], "y": ["b"]})).teams == ((0, 2), (1,))
    assert layout_of(declaring(2)).teams == layout_of(declaring(["x", "y"])).teams == ()
    assert layout_of(declaring({"red": ["knight"]})).teams == ()
    with pytest.raises(randori.UsageError, match="In the environment: `teams` misses seat 1"):
        layout_of(declaring([["a", "c"]]))


def test_one_row_of_slots_fits_teams_of_different_make_ups():
    layout = teamed(layout_of(Shifts), [[0], [1, 2]])
    slots = Slots(layout, layout.groups)
    assert (slots.count, slots.slot_of.tolist(), slots.team_of.tolist()) == (
        2,
        [0, 0, 1],
        [0, 1, 1],
    )


def test_a_state_space_is_declared_or_inferred_or_absent():
    assert layout_of(Shifts).state_space is layout_of(Visitors).state_space is None
    for env, arguments in (Shifts, {"tell": True}), (Lottery, {}):
        assert layout_of(env, **arguments).state_space == Box(-np.inf, np.inf, (1,))
    assert layout_of("pettingzoo:mpe2:mpe/simple_spread-v4").state_space.shape == (54,)


@pytest.mark.parametrize(
    ("state", "space", "words"),
    [
        (lambda self: [np.nan], None, "a state that is not finite"),
        (lambda self: [1, 2], Box(-1, 1, (1,)), "does not fit `state_space`"),
        (lambda self: self.prise, None, "It raised AttributeError"),
        (lambda self: {"prize": 1}, None, "Without a `state_space`"),
    ],
)
def test_a_bad_state_stops_only_those_who_read_it(state, space, words, trainer):
    broken = type("Broken", (Lottery,), {"state": state, "state_space": space})
    with environments.opened(broken, 1, {}) as env:
        assert words in examine(env, 10, 0).problems[0]
    with pytest.raises(randori.RandoriError, match=words):
        trainer(broken, algorithm="mappo").train()
    assert trainer(broken, {"global_state": "joined"}, "mappo").train()["updates"]
    assert trainer(broken).train()["updates"]


@pytest.mark.slow
def test_by_default_all_seats_are_one_team_unless_they_are_rivals(trainer, caplog):
    assert trainer(Shifts, algorithm="qmix").config["teams"] == [[0, 1, 2]]
    assert "All 3 seats are one team" in caplog.text
    for env in (functools.partial(Tug, length=300), "connect4"):
        with pytest.raises(randori.UsageError, match="These seats are rivals"):
            trainer(env, {"envs": 256}, "mappo")


def test_an_opponent_divides_the_teams_and_may_not_split_one(trainer):
    facing = {"algorithm": "qmix", "opponent": "random"}
    assert trainer(Tug, {"seats": [0, 2]}, **facing).config["teams"] == PULLING
    assert trainer("tictactoe", **facing).config["teams"] == [[0], [1]]
    with pytest.raises(randori.UsageError, match=r"The team \[0, 1, 2\] would be split"):
        trainer("skirmish", {"seats": [0]}, **facing)


@pytest.mark.parametrize("algorithm", ["qmix", "mappo", "ppo"])
def test_a_team_is_one_player_in_eval_and_the_arena(algorithm, trainer):
    training = trainer(Tug, {"teams": PULLING}, algorithm)
    training.fit(iterations=1)
    for pair in randori.arena(Tug, ["random", training.run, "random"], games=4).pairs:
        assert [each["seats"] for each in pair.by_seat] == PULLING
    line = f"eval {fake_games.__file__}:Tug random {training.run} --opponent random --episodes 1"
    for result in as_json(line)["results"]:
        assert [each is not None for each in result["seat_returns"]] == [True, False, True, False]
    found = randori.evaluate(Tug, training.run, opponent="random", episodes=1)
    assert [each is not None for each in found.seat_returns] == [True, False, True, False]
    assert found.returns == [found.seat_returns[0] + found.seat_returns[2]]


def test_one_team_has_no_opponent_to_show_its_strength_against(trainer):
    assert trainer(Shifts, algorithm="mappo").fit(iterations=2)["evaluation"] is None


@pytest.mark.parametrize("algorithm", ["qmix", "mappo"])
@pytest.mark.slow
def test_a_league_takes_its_sides_from_the_teams_and_mutates_reward_weights(algorithm):
    config = {
        "envs": 8,
        "rollout": 32,
        "freeze_steps": 256,
        "turn_steps": 256,
        "mutation_chance": 1,
        "mutate": {"reward_weights.kills": [0, 2]},
    }
    with randori.Trainer(algorithm, "skirmish", config, league=True, out="run") as league:
        league.fit(iterations=12)
    assert as_json("resume run --iterations 14")["iteration"] == 14
    mutated = json.loads(Path("run/members/main-2/member.json").read_text())
    assert mutated["settings"]["reward_weights"]["kills"] in (0.4, 0.625)
    (pair,) = as_json("arena skirmish run#nash run#main-0 --games 4")["pairs"]
    assert [each["seats"] for each in pair["by_seat"]] == [[0, 1, 2], [3, 4, 5]]


def test_a_mixture_draws_one_member_for_a_whole_team(trainer):
    members = [trainer(Tug, {"teams": PULLING}, seed=seed).agent for seed in range(2)]
    with environments.opened(Tug, 20, {}) as env:
        table = EnvRunner(env, [NamedPlayer("mixture", Mixture(members, [1, 1], [False, False]))])
        table.reset(0)
        ((_, choice, _),) = table.choose()
    drawn = choice.memory[:, -1].reshape(20, 4)
    assert (drawn[:, :2] == drawn[:, 2:]).all()
    assert (drawn[:, 0] != drawn[:, 1]).any()


def test_a_mixtures_team_shares_its_draw_even_if_its_seats_move_in_turn(trainer):
    config = {"teams": [[0, 1]], "eval_opponent": None}
    members = [trainer("tictactoe", config, seed=seed).agent for seed in range(2)]
    with environments.opened("tictactoe", 200, {}) as env:
        table = EnvRunner(env, [NamedPlayer("mixture", Mixture(members, [1, 3], [False, False]))])
        table.reset(0)
        games = [[set()] for _ in range(200)]
        for _ in range(30):
            ((turn, choice, _),) = table.choose()
            finished = table.advance().finished
            for copy, member in zip(turn.copies, choice.memory[:, -1], strict=True):
                games[copy][-1].add(member)
                games[copy] += [set()] * int(finished[copy])
    assert all(len(game) <= 1 for copy in games for game in copy)
    drawn = np.array([[min(game) for game in copy[:3]] for copy in games]) - 1
    assert drawn.mean() == pytest.approx(0.75, abs=0.06)
    assert (drawn[:, 0] != drawn[:, 1]).mean() == pytest.approx(0.375, abs=0.1)


def test_a_mixture_of_squads_takes_back_the_memory_of_a_seat_that_needs_less():
    settings = PPOSettings.parse({"frames": 2})
    groups = (
        SeatGroup((0,), Discrete(1), Discrete(2)),
        SeatGroup((1,), Box(0, 1, (3,)), Discrete(2)),
    )
    squad = MultiPolicyAgent([PolicyAgent(group, settings.design()) for group in groups])
    mixture = Mixture([squad, squad], [1, 1], [False, False])
    _, memory = mixture.act(0)
    assert mixture.act(0, memory)[1].tolist() == memory.tolist()
    assert mixture.probabilities(0, memory).tolist() == [0.5, 0.5]


def test_teams_are_found_on_a_wrapper_in_the_middle():
    class Sides(gymnasium.Wrapper):
        teams = ((0,), (1,))

    assert layout_of(lambda: gymnasium.Wrapper(Sides(Treadmill()))).teams == ((0,), (1,))
    holder = Treadmill()
    holder.env = Sides(Treadmill())
    assert attribute_of(gymnasium.Wrapper(holder), "teams") is None


def test_teams_may_be_a_table_in_a_file():
    Path("sides.toml").write_text("teams = { red = [0, 2], blue = [1, 3] }")
    with randori.Trainer("ppo", Tug, "sides.toml") as training:
        assert training.config["teams"] == PULLING
