"""From recorded games to targets, against hand arithmetic."""

import numpy as np
import pytest
import torch
from fake_envs import Counter

from randori.agents.search_agent import SearchAgent
from randori.algorithms.muzero.actor import SearchActor
from randori.algorithms.muzero.episodes import GameRecorder
from randori.algorithms.muzero.loss import augment, make_unrolls, muzero_losses
from randori.algorithms.muzero.reanalyse import ReanalyseConfig, Reanalyser
from randori.algorithms.muzero.settings import MuZeroSettings
from randori.buffers.replay import ReplayBuffer
from randori.registry import environments
from randori.toolkit import Context

ROW_DTYPE = np.dtype(
    [
        *((name, "f4", (1,)) for name in ("policy", "values", "rewards")),
        *((name, "?") for name in ("strayed", "ended")),
    ]
)
FIRST, NONE = np.array([0]), np.zeros(0, int)


def every_start(episodes, unroll, td_steps, gamma):
    replay = ReplayBuffer(episodes.rows.dtype, 1000, 4)
    replay.add(episodes, None)
    indices = np.flatnonzero(episodes.offsets() < episodes.starts.repeat(episodes.lengths))
    return make_unrolls(replay, indices, np.ones(len(indices)), unroll, td_steps, gamma)


def four_moves(ending, sequence=10, strayed=None):
    """They pay 1, 2, 4 and 8, from positions whose stored values are 100, 200 and so on."""
    recorder = GameRecorder(ROW_DTYPE, 1, sequence, overlap=3)
    for time in range(4):
        recorder.add(FIRST, np.array([(1, 100 * time + 100, 0, time == strayed, False)], ROW_DTYPE))
        recorder.add_rewards(np.array([[2.0**time]]))
        if time < 3:
            recorder.end_step(NONE, NONE)
    if ending == "cut":
        recorder.add(FIRST, np.array([(0, 500, 0, False, False)], ROW_DTYPE))
    recorder.end_step(*((NONE, FIRST) if ending == "cut" else (FIRST, NONE)))
    return every_start(recorder.pop_episodes(), unroll=1, td_steps=2, gamma=0.5)


@pytest.mark.parametrize("sequence", [1, 2, 3, 10])
@pytest.mark.parametrize(
    ("ending", "targets"),
    [("ended", [1 + 1 + 75, 2 + 2 + 100, 4 + 4, 8]), ("cut", [77, 104, 4 + 4 + 125, 8 + 250])],
)
def test_targets_are_the_same_wherever_a_game_is_split(ending, targets, sequence):
    batch = four_moves(ending, sequence)
    assert batch.value_targets()[:, 0, 0].tolist() == targets
    assert batch.value_targets()[:3, 1, 0].tolist() == targets[1:]
    assert batch.has_value.tolist() == [[True, True]] * 3 + [[True, False]]
    assert batch.is_real[3].tolist() == [True, ending == "cut"]
    assert batch.has_transition[3].tolist() == [True, False]


def test_no_return_looks_past_a_random_move():
    batch = four_moves("ended", strayed=1)
    assert batch.value_targets()[:, 0, 0].tolist() == [1 + 100, 200, 8, 8]


def played(env, **settings):
    settings = MuZeroSettings(hidden=(8,), simulations=4, **settings)
    with environments.opened(env, 4, {}) as made:
        actor = SearchActor(made, settings, Context())
        actor.start(0)
        play = actor.collect().experience
        agent = SearchAgent(made.layout.groups[0], settings.design(), settings.search_config())
    for parameter in agent.model.network.parameters():
        torch.nn.init.normal_(parameter, std=0.1, generator=torch.Generator().manual_seed(0))
    return play, agent


def test_the_winner_is_paid_once_and_values_follow_the_seat():
    episodes = played("tictactoe")[0].episodes
    batch, last = every_start(episodes, 2, 9, 1.0), episodes.lengths.cumsum() - 1
    assert np.flatnonzero(episodes.rows["ended"]).tolist() == last.tolist()
    assert not np.delete(episodes.rows["rewards"], last, axis=0).any()
    assert episodes.rows["sight"]["seat"].tolist() == (episodes.offsets() % 2).tolist()
    outcomes = episodes.rows["rewards"][last]
    assert outcomes.any()
    assert (
        batch.value_targets()[:, 0].tolist() == outcomes.repeat(episodes.lengths, axis=0).tolist()
    )


def test_an_unroll_under_a_symmetry_is_still_a_real_game():
    play, _ = played("tictactoe", frames=2)
    batch = every_start(play.episodes, 2, 1, 1.0)
    before = batch.rows.copy()
    augment(batch, play.symmetries, np.random.default_rng(0))
    assert len(play.symmetries[0]) == 8
    assert np.mean(before["move"] != batch.rows["move"]) > 0.5
    for rows, old, real in zip(batch.rows, before, batch.is_real, strict=True):
        empty = ~rows["sight"]["view"].reshape(3, 2, -1, 9)[:, -1, :2].any(axis=1)
        assert empty.tolist() == rows["legal"].tolist()
        assert rows["policy"][0, rows["move"][0]] == old["policy"][0, old["move"][0]]
        if real[1]:
            assert np.flatnonzero(empty[0] & ~empty[1]).tolist() == [rows["move"][0]]
        if real[2]:
            assert rows["sight"]["recent"][2].tolist() == [rows["move"][0] + 1]


@pytest.mark.parametrize(("codes", "losses"), [(0, 5), (4, 7)])
def test_what_lies_past_a_games_end_changes_no_loss(codes, losses):
    play, agent = played("tictactoe", chance_codes=codes)
    batch = every_start(play.episodes, 4, 2, 0.9)
    clean = muzero_losses(agent.model, batch, consistency=True)[0]
    batch.rows["move"][~batch.is_real], batch.rows["rewards"][~batch.is_real] = 3, 0.5
    batch.rows["sight"]["view"][~batch.is_real], batch.reward_sums[~batch.is_real] = 1, 0.5
    assert min(clean[:losses]) > 0
    torch.testing.assert_close(muzero_losses(agent.model, batch, consistency=True)[0], clean)


class TwoOfTen(Counter):
    def __init__(self):
        super().__init__()
        self.action_space = type(self.action_space)(10)

    def action_masks(self):
        return np.isin(range(10), [3, 9])


@pytest.mark.parametrize("rule", ["puct", "gumbel"])
def test_with_two_legal_actions_of_ten_fresh_targets_lie_on_those_two(rule):
    play, agent = played(TwoOfTen, search=rule)
    batch = every_start(play.episodes, 2, 1, 0.9)
    old = batch.rows["policy"].copy()
    reanalyser = Reanalyser(agent.state(), torch.device("cpu"))
    batch = reanalyser.refresh(
        batch, ReanalyseConfig(True, 0.5, agent.search_config), np.random.default_rng(0)
    )
    new, half = batch.rows["policy"], batch.researched
    assert half == pytest.approx(len(old) / 2, abs=0.5)
    assert ((new[:half] != old[:half]).any(), (new[half:] != old[half:]).any()) == (True, False)
    for policies in (old[:, 0], new[:, 0]):
        assert policies[:, [3, 9]].sum(axis=1) == pytest.approx(1)
    refreshed = batch.bootstrap_rows[batch.bootstraps & (batch.discounts > 0)]
    assert refreshed["values"] == pytest.approx(agent.model.evaluate(refreshed["sight"])[1])
    assert np.isfinite(batch.value_targets()).all()
