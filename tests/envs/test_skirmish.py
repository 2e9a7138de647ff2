import itertools

import numpy as np
import pytest
from helpers import as_json, run
from PIL import Image

import randori
from randori.agents.player import NamedPlayer
from randori.collect.runner import EnvRunner
from randori.envs.builtin.skirmish import Skirmish
from randori.envs.builtin.two_step import TwoStep
from randori.players.scripts import RandomPlayer

WAIT, FORWARD, BACK, LEFT, RIGHT, ATTACK = range(6)


def placed(units, **arguments):
    """One copy with these units: x, y, health and cooldown."""
    env = Skirmish(1, **arguments)
    env.reset(np.zeros(1, np.uint64))
    env.units[0] = units
    return env, env.restore(env.snapshot())


@pytest.mark.parametrize("branch", [0, 1])
def test_two_step_pays_the_papers_table(branch):
    env, pairs = TwoStep(4), np.array(list(itertools.product(range(2), repeat=2)))
    assert env.reset(np.zeros(4, np.uint64)).states.tolist() == [[1, 0, 0]] * 4
    step = env.step([np.array([[branch, 0], [branch, 1]] * 2)])
    assert not (step.rewards.any())
    assert not (step.finished.any())
    assert step.observations[0].argmax(axis=2).tolist() == [[1 + branch] * 2] * 4
    step = env.step([pairs])
    assert (2 * step.rewards).T.tolist() == [[0, 1, 1, 8] if branch else [7] * 4] * 2
    assert (step.terminated.all(), step.truncated.any(), step.finished.all()) == (True, False, True)
    assert randori.evaluate("two-step", "expert", episodes=3).returns == [8] * 3


def test_a_unit_sees_only_so_far_and_attacks_only_in_range():
    _, step = placed([[-8, 0, 6, 0], [-4, 0, 3, 1], [-2, 0, 6, 0], [0, 0, 6, 0]], blue=1, red=3)
    seen, masks = step.observations[0][0], step.masks[0][0]
    assert seen[0, :4].tolist() == [-1, 0, 1, 0]
    near, far, unseen = seen[0, 4:25].reshape(3, 7)
    assert near == pytest.approx([4 / 7, 0, 0.5, 1, 4 / 7, 1, 1])
    assert far == pytest.approx([6 / 7, 0, 1, 0, 6 / 7, 0, 1])
    assert not unseen.any()
    assert masks[0].tolist() == [1, 1, 0, 1, 1, 1, 0, 0]  # Its back is to the edge.
    assert not masks[1, ATTACK:].any()  # It is cooling down.
    assert step.states[0, 3].tolist() == [0, 0, 1, 0]


def test_red_sees_and_moves_as_blue_would_on_a_field_turned_round():
    blue = np.array([[-1, 2, 6, 0], [-3, -1, 2, 1]], float)
    env, step = placed([*blue, *blue * [-1, -1, 1, 1]], blue=2, red=2)
    for actions in ([FORWARD, LEFT], [RIGHT, BACK], [ATTACK, WAIT]):
        step = env.step([np.array([actions * 2])])
        for shown in (step.observations[0][0], step.masks[0][0]):
            assert np.array_equal(shown[:2], shown[2:])


def test_shots_cool_down_kill_and_win_and_each_is_a_component():
    env, _ = placed([[0, 0, 6, 0], [0, 1, 6, 0], [3, 0, 1, 0], [3, 1, 2, 0]], blue=2, red=2)
    step = env.step([np.array([[ATTACK, ATTACK + 1, WAIT, WAIT]])])
    assert step.components[0].sum(axis=0) == pytest.approx([2 / 12, 1 / 2, 0])
    assert step.terminated[0].tolist() == [0, 0, 1, 0]
    assert step.acting[0].tolist() == [1, 1, 0, 1]
    assert not (step.rewards.any())
    assert not (step.masks[0][0, 2].any())
    assert not (step.masks[0][0, 0, 5:].any())
    step = env.step([np.zeros((1, 4), int)])
    assert step.masks[0][0, 0, ATTACK:].tolist() == [0, 1]
    step = env.step([np.array([[ATTACK + 1, ATTACK + 1, WAIT, WAIT]])])
    assert step.components[0, :2] == pytest.approx(np.array([[1 / 24, 1 / 4, 1 / 2]] * 2))
    assert step.rewards[0].tolist() == [0.5, 0.5, -0.5, -0.5]  # The dead share it too.
    assert (step.finished[0], step.alive.all()) == (True, True)


def test_the_time_limit_cuts_the_living_short_and_shows_what_came_next():
    env, _ = placed([[0, 0, 6, 0], [5, 0, 6, 0]], blue=1, red=1, max_episode_steps=1)
    step = env.step([np.array([[FORWARD, WAIT]])])
    assert (step.truncated.all(), step.terminated.any(), step.rewards.any()) == (True, False, False)
    assert step.final_masks[0][0, :, ATTACK].all()
    assert step.final_states[0, 0, 0] == step.final_observations[0][0, 0, 0] == 1 / 8


def test_the_expert_goes_for_the_nearest_living_enemy():
    env, _ = placed([[0, 0, 6, 0], [0, -7, 6, 0], [1, 0, 0, 0], [3, 0, 6, 1], [0, 2, 6, 0]], blue=2)
    actions = env.expert(np.zeros(4, int), np.array([0, 1, 3, 4]))
    assert actions.tolist() == [ATTACK + 2, LEFT, WAIT, ATTACK]


@pytest.mark.parametrize(("blue", "red"), [(3, 3), (1, 4), (5, 2)])
def test_random_play_stays_in_its_spaces_and_a_snapshot_restores_it(blue, red):
    table = EnvRunner(env := Skirmish(16, blue, red), [NamedPlayer("random", RandomPlayer(env))])
    table.reset(0)

    def play():
        for _ in range(100):
            table.choose()
            step = table.advance()
            assert max(np.abs(step.observations[0]).max(), np.abs(step.states).max()) <= 1
            assert step.rewards.sum(axis=1) == pytest.approx(0)
            assert (step.alive == (env.units[..., 2] > 0)).all()
        return env.states.copy()

    play()
    saved, first = table.state(), play()
    assert table.restore(saved)
    assert np.array_equal(play(), first)


def test_random_almost_never_beats_the_expert_who_wins_half_against_itself():
    found = as_json("eval skirmish random expert --opponent expert --episodes 1000")["results"]
    assert found[0]["wins"] < 10
    assert (found[1]["draws"], found[1]["wins"]) == (0, pytest.approx(500, abs=50))
    assert set(found[1]["returns"]) == {-1, 1}


def test_it_is_drawn_and_a_person_sees_only_what_a_unit_does():
    done = run("eval skirmish expert --episodes 1 --render --video fight.gif")
    assert "plays 5 attack red_0" in done.stderr
    assert Image.open("fight.gif").n_frames > 8
    env, _ = placed([[0, 0, 6, 0], [2, 1, 4, 0], [8, 0, 6, 0]], blue=1, red=2)
    assert env.text(0, 0).splitlines()[1:] == ["red_0: health 4, +2.0 forward, +1.0 left"]
    assert "from 1 to 32" in run("eval skirmish random --env-arg red=33").stderr
