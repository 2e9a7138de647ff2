"""A user's `Game`, as a match and as positions."""

import random
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete

from randori.base.errors import BrokenEnvError, UsageError, brief, whole_number
from randori.base.types import Array
from randori.envs import components, positions
from randori.envs.game import Game
from randori.envs.matches import MOST_SEATS, RepeatableMatch, Slate, grouped
from randori.envs.positions import MOST_PLIES, OVER, Rules
from randori.envs.shape import Layout, Symmetry
from randori.envs.teams import as_declared

_VETTED_GAMES, _VETTED_MOVES = 30, 200


class Referee:
    """Plays a game, holds it to its interface, and keeps track of where it stands."""

    def __init__(self, game: Game) -> None:
        self.game, self.name = game, type(game).__name__
        if not hasattr(game, "actions"):
            raise BrokenEnvError(f"{self.name} needs `actions`: how many actions the game has.")
        self.actions = whole_number(f"{self.name}.actions", game.actions, most=1_000_000)
        self.seats = whole_number(f"{self.name}.seats", game.seats, most=MOST_SEATS)
        self.seed = -1
        self.history: list[int] = []

    def start(self, seed: int) -> None:
        """Begin a game."""
        self.seed, self.history, self.returns = seed, [], [0.0] * self.seats
        self.game.rng = np.random.default_rng(seed)
        self._look(self.game.reset(), over=False)

    def play(self, action: int) -> list[float]:
        """Make a move, and return the rewards."""
        result = self.game.step(action)
        self.history.append(action)
        try:
            observation, given, over = result
            rewards = [float(each) for each in (given if self.seats > 1 else np.ravel(given))]
            self.returns = [a + b for a, b in zip(self.returns, rewards, strict=True)]
            over = bool(over)
        except (TypeError, ValueError):
            raise BrokenEnvError(
                f"{self.name}.step() must return (observation, rewards, over), with a reward for "
                f"each of the {self.seats} seats, not {brief(result)}."
            ) from None
        self._look(observation, over)
        return rewards

    def _look(self, observation: Any, over: bool) -> None:
        self.observation, self.mover = observation, OVER
        self.legal: list[int] = []
        if over:
            return
        mover, legal = self.game.to_move(), self.game.legal_actions()
        if not _is_index(mover, self.seats):
            raise BrokenEnvError(
                f"{self.name}.to_move() must return a seat from 0 to {self.seats - 1}, not "
                f"{brief(mover)}."
            )
        listed = list(legal) if np.iterable(legal) else []
        valid = all(_is_index(action, self.actions) for action in listed)
        if not (listed and valid and len(set(listed)) == len(listed)):
            raise BrokenEnvError(
                f"Until the game is over, {self.name}.legal_actions() must list one or more "
                f"actions from 0 to {self.actions - 1}, each once, not {brief(legal)}."
            )
        self.mover, self.legal = int(mover), list(map(int, listed))


def _is_index(value: Any, count: int) -> bool:
    return (type(value) is int or isinstance(value, np.integer)) and bool(0 <= value < count)


class Spare(Referee):
    """A game for looking ahead. It stops at anything that would let a search foresee chance."""

    _vetted = False

    def reach(self, seed: int, history: list[int]) -> None:
        """Stand where these moves lead."""
        if not self._vetted:
            self._vet()
        if self.seed != seed or self.history != history[: len(self.history)]:
            self.start(seed)
        for action in history[len(self.history) :]:
            if action not in self.legal:
                raise _unrepeatable(self)
            self.play(action)

    def start(self, seed: int) -> None:
        super().start(seed)
        self._unused = self.game.rng.bit_generator.state

    def play(self, action: int) -> list[float]:
        rewards = super().play(action)
        if self.game.rng.bit_generator.state != self._unused:
            raise HiddenChanceError(
                "This game draws from `rng` in step(), so a search would see the dice before they "
                "are thrown. Use a player that does not search, or write the game for OpenSpiel."
            )
        return rewards

    def _vet(self) -> None:
        """Look for chance from some other source, by playing a few games twice."""

        def transcript(seed: int) -> list[Any]:
            self.start(seed)
            draw, seen = random.Random(seed), list[Any]()
            while self.mover != OVER and len(seen) < _VETTED_MOVES:
                seen.append((self.play(draw.choice(self.legal)), self.mover, self.legal))
            return seen

        if any(transcript(seed) != transcript(seed) for seed in range(_VETTED_GAMES)):
            raise _unrepeatable(self)
        self._vetted = True


class GamePosition(NamedTuple):
    """A `Position`. A spare game is played up to it when needed, since a copy may not be true."""

    spare: Spare
    seed: int
    history: list[int]

    def mover(self) -> int:
        return self._reached().mover

    def legal(self) -> Sequence[int]:
        return self._reached().legal

    def chances(self) -> Sequence[float]:
        return []

    def after(self, action: int) -> "GamePosition":
        return GamePosition(self.spare, self.seed, [*self.history, action])

    def payoff(self, seat: int) -> float:
        return self._reached().returns[seat]

    def playout(self, streams: Array, row: int) -> "GamePosition":
        spare, draw = self._reached(), positions.generator(streams, row)
        for _ in range(MOST_PLIES):
            if spare.mover == OVER:
                return GamePosition(spare, self.seed, list(spare.history))
            spare.play(draw.choice(spare.legal))
        raise positions.endless()

    def observation(self) -> Any:
        return self._reached().observation

    def knowledge(self) -> Hashable:
        return tuple(self.history)

    def _reached(self) -> Spare:
        self.spare.reach(self.seed, self.history)
        return self.spare


class HiddenChanceError(UsageError):
    """A game draws at random where looking ahead would have to know the odds."""


def _unrepeatable(referee: Referee) -> HiddenChanceError:
    return HiddenChanceError(
        f"The same seed and moves gave another game of {referee.name}. Draw only from self.rng, "
        "and keep nothing from the game before."
    )


class GameMatch(RepeatableMatch):
    """`spare` gives a game for looking ahead, if there can be one."""

    def __init__(self, game: Game, spare: Callable[[], Spare] | None) -> None:
        self._referee, self._spare = Referee(game), spare

    def layout(self) -> Layout:
        referee, game = self._referee, self._referee.game
        if (space := game.observation_space) is None:
            referee.start(0)
            try:
                first = np.array(referee.observation, np.float32)
            except (TypeError, ValueError):
                first = np.array(np.nan)
            if not np.isfinite(first).all():
                raise BrokenEnvError(
                    f"{referee.name}.reset() must return an array of numbers, not "
                    f"{brief(referee.observation)}. For anything else, set `observation_space`."
                )
            space = Box(-np.inf, np.inf, first.shape)
        groups = grouped([(space, Discrete(referee.actions))] * referee.seats, masks_aside=True)
        hidden = game.perfect_information is False
        layout = Layout(groups, hidden=hidden, components=components.declared_by(game))
        return as_declared(layout, game)

    def rules(self) -> Rules | None:
        if self._spare is None or not self._referee.game.perfect_information:
            return None
        self._referee.start(0)
        untouched = np.random.default_rng(0).bit_generator.state
        fixed = self._referee.game.rng.bit_generator.state == untouched
        return Rules(GamePosition(self._spare(), 0, []) if fixed else None)

    def position(self) -> GamePosition:
        assert self._spare is not None
        referee = self._referee
        position = GamePosition(self._spare(), referee.seed, list(referee.history))
        try:
            np.testing.assert_equal(position.observation(), referee.observation)
        except AssertionError:
            raise _unrepeatable(referee) from None
        return position

    def start(self, seed: int, reseed: bool, slate: Slate) -> None:
        self._referee.start(seed)
        slate.alive[:] = True
        self._ask(slate)

    def step(self, actions: dict[int, Any], slate: Slate) -> None:
        for seat, reward in enumerate(self._referee.play(actions[self._referee.mover])):
            slate.pay(seat, reward)
        if (game := self._referee.game).reward_components:
            slate.itemise({components.KEY: game.components()})
        self._ask(slate)

    def symmetries(self) -> list[Symmetry]:
        listed = self._referee.game.symmetries()
        try:
            return [Symmetry(*(np.array(order, int).ravel() for order in each)) for each in listed]
        except (TypeError, ValueError):
            raise BrokenEnvError(
                f"{self._referee.name}.symmetries() must list pairs of lists of indices, not "
                f"{brief(listed)}."
            ) from None

    def text(self, seat: int | None) -> str | None:
        drawn = self._referee.game.render()
        return None if drawn is None else str(drawn)

    def _ask(self, slate: Slate) -> None:
        referee = self._referee
        if referee.mover != OVER:
            mask = np.zeros(referee.actions, bool)
            mask[referee.legal] = True
            slate.ask(referee.mover, referee.observation, mask)
