"""No search, and no person, is shown what their seat may not know."""

import copy
import io
import pickle
import random
import signal
import threading

import numpy as np
import pyspiel
import pytest
from fake_games import Nim
from gymnasium.spaces import Box, Discrete

import randori
from randori import UsageError
from randori.players import searchers
from randori.playtest import play as playing
from randori.registry import environments
from randori.toolkit import CompiledEnv, uniform

TINY = {"envs": 4, "simulations": 4, "replay_fill": 50, "minibatch": 16, "eval_opponent": None}


class Thrown(Nim):
    """A move may take just one stone, by dice that `throw` gives in `reset`."""

    def reset(self):
        self.dice = self.throw()
        return super().reset()

    def throw(self):
        return iter(self.rng.random(64).tolist()).__next__

    def step(self, action):
        return super().step(action if self.dice() < 0.5 else 0)


def thrown(throw):
    return type("Thrown", (Thrown,), {"throw": throw})


def reseed_globally(game):
    random.seed(0)
    return random.random


class Deck(Nim):
    """Its first observation shows half of one shuffle, so that no two seeds look alike."""

    def reset(self):
        self.cards = self.rng.permutation(52)
        return super().reset()

    def look(self):
        return [self.left, *self.cards[:26]]

    def step(self, action):
        return super().step(action if self.cards[-self.left] % 2 else 0)


class Late(Nim):
    """Its luck never shows in random play."""

    def reset(self):
        self.prize = self.rng.integers(1000)
        return super().reset()


class Secret(Nim):
    """Only the first seat is shown the card that decides the game."""

    def reset(self):
        self.card = int(self.rng.integers(2))
        return super().reset()

    def look(self):
        return [self.left, self.card * (self.seat == 0)]

    def step(self, action):
        seen, rewards, over = super().step(action)
        return seen, [each * (1 + self.card) for each in rewards], over


class Born(Nim):
    def __init__(self):
        super().__init__()
        self.stake = random.SystemRandom().random()

    def step(self, action):
        seen, rewards, over = super().step(action)
        return seen, [each * self.stake for each in rewards], over


class Shown(Nim):
    """All of its luck is in the first observation."""

    games = 0

    def reset(self):
        super().reset()
        self.games += 1
        self.left = 4 * int(self.rng.integers(1, 3)) + int(self.rng.integers(1, 3))
        self.marks = set(self.rng.choice(40, 5, replace=False).tolist())
        return self.look()

    def look(self):
        return [self.left, *sorted(getattr(self, "marks", range(5)))]


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (Thrown, "random values in reset.*`dice`.*`muzero`"),
        (thrown(lambda self: random.Random(self.rng.random()).random), "random values in reset"),
        (thrown(lambda self: self.rng.spawn(1)[0].random), "random values in reset"),
        (thrown(lambda self: copy.deepcopy(self.rng).random), "random values in reset"),
        (thrown(lambda self: (x for x in self.rng.random(64)).__next__), "random values in reset"),
        (thrown(reseed_globally), "`random` or `np.random`"),
        (Deck, "random values in reset.*`cards`"),
        (Late, "random values in reset.*`prize`"),
        (Secret, "random values in reset"),
    ],
)
def test_luck_that_is_drawn_ahead_is_never_searched(game, message):
    with pytest.raises(UsageError, match=message):
        randori.evaluate(game, "mcts:5", episodes=1)
    assert len(randori.evaluate(game, "random", episodes=2).returns) == 2


def test_every_kind_of_search_refuses_dice_that_were_thrown_in_reset(trainer):
    fair = trainer(Nim, TINY, "alphazero")
    for attempt in (
        lambda: trainer(Thrown, TINY, "alphazero"),
        lambda: trainer(Thrown, opponent="minimax:2"),
        lambda: trainer(Thrown, {"teacher": "mcts:5"}),
        lambda: randori.evaluate(Thrown, fair.agent, episodes=1),
    ):
        with pytest.raises(UsageError, match="random values in reset"):
            attempt()
    assert randori.evaluate(Thrown, fair.agent, episodes=1, simulations=0).returns == [0]
    assert trainer(Thrown, TINY, "muzero").train()["steps"]


def test_luck_that_is_drawn_as_the_game_is_built_is_refused():
    with pytest.raises(UsageError, match="never in __init__"):
        randori.evaluate(Born, "minimax:10", episodes=1)


def test_a_random_start_that_every_seat_sees_is_searched():
    assert randori.evaluate(Shown, "minimax:10", opponent="random", seats=[0], episodes=8).wins == 8


class Guess(CompiledEnv):
    """Name a coin, which was tossed a step before."""

    def __init__(self, copies, shown=False):
        self.shown = shown
        spaces = {"observation_space": Box(0, 1, (2,)), "action_space": Discrete(2)}
        super().__init__(copies, **spaces, state_size=3, max_episode_steps=9)

    def start(self, chosen):
        self.states[chosen] = 0

    def advance(self, actions, rewards, terminated):
        rewards[:] = actions == self.states[:, 1]
        self.states[:, 2] += 1  # It is not shown, and is no luck.
        for row in range(self.copies):
            self.states[row, :2] = uniform(self.streams, row), uniform(self.streams, row) < 0.5

    def observe(self, chosen, observations):
        observations[chosen] = self.states[chosen, :2] * [1, self.shown]


def test_snapshots_are_searched_only_if_their_luck_is_shown(trainer):
    with pytest.raises(UsageError, match=r"does not show, in `states\[:, 1\]`"):
        trainer(Guess, TINY, "alphazero").train()
    assert trainer(Guess, TINY, "alphazero", env_args={"shown": True}).train()["steps"]


def test_each_openspiel_game_is_played_by_its_own_rules(tmp_path):
    for pay in (1.0, 7.0):
        table = [[pay] * 2] * 2
        wrapped = pyspiel.convert_to_turn_based(pyspiel.create_matrix_game(table, table))
        assert randori.evaluate(wrapped, "random", episodes=2).seat_returns == [pay, pay]
    for pay in (1.0, 7.0):
        leaves = f't "" 1 "" {{ {pay} {pay} }}\nt "" 2 "" {{ {pay} {pay} }}\n'
        text = f'EFG 2 R "" {{ "a" "b" }} ""\n\np "" 1 1 "" {{ "l" "r" }} 0\n{leaves}'
        (tmp_path / "game.efg").write_text(text)
        found = randori.evaluate("openspiel:efg_game(filename=game.efg)", "random", episodes=2)
        assert found.seat_returns == [pay, pay]


def test_an_openspiel_game_that_samples_its_own_chance_follows_the_seed():
    def first_views(seeds):
        with environments.opened("openspiel:negotiation", 2, {}) as env:
            return env.reset(np.uint64(seeds)).observations[0][:, 0].tolist()

    one, other = first_views([1, 2])
    assert one != other
    assert first_views([2, 1]) == [other, one]


def python_game(draw):
    """Tic-tac-toe in Python, whose every seat is paid what `draw` gave at the start."""
    from open_spiel.python.games import tic_tac_toe

    class State(tic_tac_toe.TicTacToeState):
        def is_terminal(self):
            return len(self.history()) == 1

        def current_player(self):
            return pyspiel.PlayerId.TERMINAL if self.is_terminal() else 0

        def returns(self):
            return [self.pay * self.is_terminal()] * 2

    class Game(tic_tac_toe.TicTacToeGame):
        def __init__(self, draw):
            super().__init__()
            self.draw = draw

        def new_initial_state(self):
            state = State(self)
            state.pay = self.draw()
            return state

    return Game, Game(draw)


def test_a_python_openspiel_game_follows_its_arguments_and_hides_no_luck_from_a_search():
    kind, first = python_game(lambda: 1.0)
    for game, pay in ((first, 1), (kind(lambda: 7.0), 7)):
        assert randori.evaluate(game, "random", episodes=2).seat_returns == [pay, pay]
    lucky = kind(random.Random(0).random)
    assert len(set(randori.evaluate(lucky, "random", episodes=4).returns)) == 4
    with pytest.raises(UsageError, match="only at chance nodes"):
        randori.evaluate(lucky, "minimax:1")


class Unsaid(Nim):
    perfect_information = None


def test_muzero_asks_whether_a_game_that_does_not_say_hides_anything(trainer):
    with pytest.raises(UsageError, match=r"whole game\?.*'perfect_information': True"):
        trainer(Unsaid, TINY, "muzero")
    with pytest.raises(UsageError, match="hides information"):
        trainer(Unsaid, TINY | {"perfect_information": False}, "muzero")
    assert trainer(Unsaid, TINY | {"perfect_information": True}, "muzero").train()["steps"]


def play(env, answer, typed, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    options = {"games": 1, "seed": 0, "greedy": False, "simulations": None, "seats": [0]}
    playing.play(
        env, "random", **options, env_args={}, trust_code=False, perfect_information=answer
    )


def test_play_asks_too_and_keeps_the_other_players_moves_secret(monkeypatch, capsys):
    with pytest.raises(UsageError, match=r"whole game\?.*perfect_information=False"):
        play(Unsaid, None, "", monkeypatch)
    for answer in (True, False):
        play(Unsaid, answer, "0\n" * 10, monkeypatch)
        shown = capsys.readouterr().out
        assert (shown.index("random (seat 1) plays") < shown.rindex("Your move")) == answer


def test_a_person_is_not_shown_the_whole_of_a_game_that_may_hide_something():
    from fake_games import VisitorsInTurn

    from randori.envs import terminal

    class Table(VisitorsInTurn):
        def __init__(self, perfect_information):
            super().__init__()
            self.perfect_information, self.render_mode = perfect_information, "ansi"

        def render(self):
            return "every hand"

    for said in (True, False, None):
        with environments.opened(Table, 1, {"perfect_information": said}) as env:
            assert terminal.draw(env, 0, None) == "every hand"
            assert terminal.draw(env, 0, 0) == ("every hand" if said else None)


@pytest.mark.parametrize("algorithm", ["muzero", "ppo"])
def test_each_copy_of_an_agent_draws_fresh_samples_that_its_seed_repeats(algorithm, trainer):
    agent = trainer("cartpole", None, algorithm).agent
    ways = [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
    if algorithm == "muzero":
        agent = agent.with_simulations(0)
        ways.append(lambda each: each.with_simulations(0))
    for way in ways:
        runs = []
        for _ in range(2):
            agent.seed(1)
            runs.append([way(agent).act([0.0] * 4)[0] for _ in range(12)])
        assert runs[0] == runs[1]
        assert set(runs[0]) == {0, 1}


@pytest.mark.parametrize("searcher", ["minimax:64", "mcts:1000000"])
def test_ctrl_c_ends_a_long_compiled_search(searcher, monkeypatch):
    monkeypatch.setattr(searchers, "_MAX_COMPILED", 10**15)
    quick = f"{searcher.partition(':')[0]}:1"
    randori.evaluate("connect4", quick, episodes=1)  # It is compiled by now.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            randori.evaluate("connect4", searcher, episodes=1)
    finally:
        signal.signal(signal.SIGINT, before)
    for thread in threading.enumerate():
        if thread.name.startswith("randori-search"):
            thread.join()
