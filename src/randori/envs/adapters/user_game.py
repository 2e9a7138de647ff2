"""A user's `Game`, as a match and as positions."""

import pickle
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete

from randori.base.errors import BrokenEnvError, brief
from randori.base.types import Array
from randori.envs import game_state
from randori.envs import reward_components as components
from randori.envs.adapters.checked_game import CheckedGame
from randori.envs.adapters.hidden_luck import dice_in_step, require_no_hidden_luck, unrepeatable
from randori.envs.adapters.python_games import ReplayableGame, StepWriter, grouped, hidden_by
from randori.envs.env import EnvSpec, Symmetry
from randori.envs.game import Game
from randori.envs.game_state import MAX_PLIES, OVER, Rules
from randori.envs.teams import as_declared


class LookaheadGame(CheckedGame):
    """A game for looking ahead. It stops at anything that would let a search foresee chance.

    `make` gives another copy of the game, which shows any luck that is drawn in `__init__`.
    """

    def __init__(self, game: Game, make: Callable[[], Game] | None = None) -> None:
        super().__init__(game)
        self._make, self._vetted = make, False

    def vet(self) -> None:
        """Raise `HiddenChanceError` if looking ahead would show luck that is yet to be seen."""
        if not self._vetted:
            self.seed = -1
            other = self.game if self._make is None else self._make()
            require_no_hidden_luck(CheckedGame(self.game), CheckedGame(other))
            self._vetted = True

    def reach(self, seed: int, history: list[int]) -> None:
        """Stand where these moves lead."""
        self.vet()
        if self.seed != seed or self.history != history[: len(self.history)]:
            self.start(seed)
        for action in history[len(self.history) :]:
            if action not in self.legal:
                raise unrepeatable(self.name)
            self.play(action)

    def start(self, seed: int) -> None:
        super().start(seed)
        self._unused = self.game.rng.bit_generator.state
        self.components: dict[str, Array] = {}  # [seat] the sum of each so far

    def play(self, action: int) -> list[float]:
        rewards = super().play(action)
        if self.game.rng.bit_generator.state != self._unused:
            self.seed = -1  # So that it never stands there again without this check.
            raise dice_in_step(self.name)
        if self.game.reward_components:
            for name, paid in self.game.components().items():
                self.components[name] = self.components.get(name, 0) + np.ravel(paid).astype(float)
        return rewards


class UserGameState(NamedTuple):
    """A `GameState`. A spare game is played up to it when needed, since a copy may not be true."""

    spare: LookaheadGame
    seed: int
    history: list[int]

    def mover(self) -> int:
        return self._reached().mover

    def legal(self) -> Sequence[int]:
        return self._reached().legal

    def chances(self) -> Sequence[float]:
        return []

    def after(self, action: int) -> "UserGameState":
        return UserGameState(self.spare, self.seed, [*self.history, action])

    def payoff(self, seat: int) -> float:
        return self._reached().returns[seat]

    def components(self) -> Mapping[str, Array]:
        """All that each seat [seat] has had so far of each reward component that was given."""
        return self._reached().components

    def playout(self, streams: Array, row: int) -> "UserGameState":
        spare, draw = self._reached(), game_state.generator(streams, row)
        for _ in range(MAX_PLIES):
            if spare.mover == OVER:
                return UserGameState(spare, self.seed, list(spare.history))
            spare.play(draw.choice(spare.legal))
        raise game_state.endless()

    def observation(self) -> Any:
        return self._reached().observation

    def knowledge(self) -> Hashable:
        return tuple(self.history)

    def _reached(self) -> LookaheadGame:
        self.spare.reach(self.seed, self.history)
        return self.spare


class UserGame(ReplayableGame):
    """`spare` gives a game for looking ahead, if there can be one."""

    shows_own_view = True

    def __init__(self, game: Game, spare: Callable[[], LookaheadGame] | None) -> None:
        self._referee, self._spare = CheckedGame(game), spare

    def layout(self) -> EnvSpec:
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
        hidden = hidden_by(game, referee.seats)
        layout = EnvSpec(groups, hidden=hidden, components=components.declared_by(game))
        return as_declared(layout, game)

    def rules(self) -> Rules | None:
        if self._spare is None or not self._referee.game.perfect_information:
            return None
        self._referee.start(0)
        # A pickle also counts the generators that were spawned.
        fixed = pickle.dumps(self._referee.game.rng) == pickle.dumps(np.random.default_rng(0))
        spare = self._spare
        return Rules(UserGameState(spare(), 0, []) if fixed else None, vet=lambda: spare().vet())

    def position(self) -> UserGameState:
        assert self._spare is not None
        referee = self._referee
        position = UserGameState(self._spare(), referee.seed, list(referee.history))
        try:
            np.testing.assert_equal(position.observation(), referee.observation)
        except AssertionError:
            raise unrepeatable(referee.name) from None
        return position

    def start(self, seed: int, reseed: bool, slate: StepWriter) -> None:
        self._referee.start(seed)
        slate.alive[:] = True
        self._ask(slate)

    def step(self, actions: dict[int, Any], slate: StepWriter) -> None:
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

    def _ask(self, slate: StepWriter) -> None:
        referee = self._referee
        if referee.mover != OVER:
            mask = np.zeros(referee.actions, bool)
            mask[referee.legal] = True
            slate.ask(referee.mover, referee.observation, mask)
