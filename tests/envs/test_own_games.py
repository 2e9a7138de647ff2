import random

import pytest
from fake_games import DicedNim, Nim, Pair, WildNim, lowest

import randori
from randori import UsageError


@pytest.mark.slow
def test_self_play_learns_nim(trainer):
    training = trainer(Nim, {"lr": 0.01, "entropy_bonus": [0.3, 0.01], "schedule_steps": 15_000})
    training.fit(15_000)
    found = randori.evaluate(
        Nim, training.agent, opponent="minimax:10", seats=[0], greedy=True, episodes=10
    )
    assert found.wins == 10


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"legal_actions": lambda self: [True, True, False]},
            "must list one or more actions from 0 to 2",
        ),
        ({"legal_actions": lambda self: [1, 1, 0]}, "each once"),
        ({"legal_actions": lambda self: []}, "Until the game is over"),
        ({"to_move": lambda self: -1}, "seat from 0 to 1, not -1"),
        ({"step": lambda self, action: (self.look(), 1, True)}, "a reward for each of the 2 seats"),
        ({"reset": lambda self: Nim.reset(self) is None or None}, "array of numbers"),
        ({"actions": 0}, "`Odd.actions` must be a whole number"),
    ],
)
def test_a_mistake_in_a_game_is_named(changes, message):
    with pytest.raises(UsageError, match=message):
        randori.evaluate(type("Odd", (Nim,), changes), "random")


def test_a_game_that_lacks_a_method_is_told_which():
    with pytest.raises(
        UsageError, match="Bare needs these methods too: legal_actions, step, to_move"
    ):
        randori.evaluate(type("Bare", (randori.Game,), {"reset": Nim.reset}), "random")


class KeptDice(Nim):
    def reset(self):
        self.throw = self.rng.random
        return super().reset()

    def step(self, action):
        return super().step(action if self.throw() < 0.5 else 0)


class OtherDice(KeptDice):
    shared = random.Random(0)  # No seed of a game reaches it.

    def reset(self):
        self.throw = self.shared.random
        return Nim.reset(self)


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (type("Unsaid", (Nim,), {"perfect_information": None}), "perfect_information = True"),
        (type("Secret", (Nim,), {"perfect_information": False}), "hides information"),
        (OtherDice, "only from self.rng"),
        (lambda: WildNim(500), "only from self.rng"),
    ],
)
def test_a_search_never_cheats_or_reads_another_game(game, message):
    with pytest.raises(UsageError, match=message):
        randori.evaluate(game, "minimax:2")


@pytest.mark.parametrize("game", [DicedNim, KeptDice])
def test_a_search_plays_a_game_with_dice_however_it_holds_its_generator(game):
    found = randori.evaluate(lambda: game(3), "mcts:100", opponent="random", seats=[0], episodes=40)
    assert 20 <= found.wins < 40


@pytest.mark.slow
def test_a_game_that_does_not_repeat_resumes_with_fresh_episodes(trainer, caplog):
    with trainer(WildNim, env_args={"stones": 500}, out="a") as first:
        first.train()
    with randori.Trainer.resume("a") as second:
        assert second.train()["iteration"] == 2
    assert "fresh episodes begin" in caplog.text


@pytest.mark.slow
def test_tuple_entries_are_seats_with_their_own_masks_and_endings(trainer):
    assert randori.evaluate(Pair, lowest, episodes=2).seat_returns == [1, 2]
    result = trainer(Pair, {"lr": 0.02}).fit(4000)
    assert result["agent_steps"] == result["steps"] * 3 / 2
    assert result["return_mean"] > 2.8


def test_one_reward_for_all_is_split_so_that_the_team_earns_it_once():
    class Shared(Pair):
        n_agents = 2

        def step(self, actions):
            return (0, 0), 5, True, False, {}

    found = randori.evaluate(Shared, "random", episodes=2)
    assert (found.returns, found.seat_returns) == ([5, 5], [2.5, 2.5])


def test_an_agent_that_has_ended_stays_out_even_if_its_flag_drops():
    class Brief(Pair):
        n_agents = 2

        def step(self, actions):
            observations, *_, info = super().step(actions)
            return observations, 6, [self.time == 1, self.time == 2], False, info

    assert randori.evaluate(Brief, "random", episodes=2).seat_returns == [3, 9]


def test_one_agent_with_tuples_stays_one_agent():
    class Alone(Pair):
        def step(self, actions):
            return (0, 0), 5, True, False, {}

    assert randori.evaluate(Alone, "random", episodes=2).seat_returns == [5]


def test_level_based_foraging_trains_as_it_is(trainer):
    result = trainer("lbforaging:Foraging-2s-8x8-2p-2f-coop-v3", {"envs": 2, "rollout": 50}).train()
    assert (result["agent_steps"], list(result["seats"])) == (200, ["0", "1"])
