"""The adapter for a user's `Game`, and its game states for search."""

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
from randori.envs.adapters.hidden_chance import (
    chance_in_step,
    require_no_hidden_chance,
    unrepeatable,
)
from randori.envs.adapters.python_games import ReplayableGame, StepWriter, hidden_by, seat_groups
from randori.envs.chance import CERTAIN, Span
from randori.envs.env import EnvSpec, Symmetry
from randori.envs.game import Game
from randori.envs.game_state import MAX_PLIES, OVER, Rules
from randori.envs.teams import as_declared


class LookaheadGame(CheckedGame):
    """A game for looking ahead. It stops at anything that would let a search foresee chance.

    `make` gives another copy of the game, which shows any randomness that is drawn in `__init__`.
    """

    def __init__(self, game: Game, make: Callable[[], Game] | None = None) -> None:
        super().__init__(game)
        self._make, self._vetted = make, False

    def check_searchable(self) -> None:
        """Raise `HiddenChanceError` if a search would foresee any randomness."""
        if not self._vetted:
            self.seed = -1
            other = self.game if self._make is None else self._make()
            require_no_hidden_chance(CheckedGame(self.game), CheckedGame(other))
            self._vetted = True

    def reach(self, seed: int, history: list[int]) -> None:
        """Go to the state that `seed` and the moves in `history` lead to."""
        self.check_searchable()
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
            self.seed = -1  # So that it never returns there without this check.
            raise chance_in_step(self.name)
        if self.game.reward_components:
            for name, paid in self.game.components().items():
                self.components[name] = self.components.get(name, 0) + np.ravel(paid).astype(float)
        return rewards


class UserGameState(NamedTuple):
    """A `GameState` reached by replaying moves, since a user's game may not copy faithfully."""

    lookahead: LookaheadGame
    seed: int
    history: list[int]

    def mover(self) -> int:
        return self._reached().mover

    def legal(self) -> Sequence[int]:
        return self._reached().legal

    def chances(self) -> Sequence[float]:
        return []

    def after(self, action: int) -> "UserGameState":
        return UserGameState(self.lookahead, self.seed, [*self.history, action])

    def sample(self, action: int, draw: float) -> "UserGameState":
        return self.after(action)

    def span(self) -> Span:
        return CERTAIN

    def payoff(self, seat: int) -> float:
        return self._reached().returns[seat]

    def components(self) -> Mapping[str, Array]:
        """All that each seat [seat] has had so far of each reward component that was given."""
        return self._reached().components

    def playout(self, rng_states: Array, row: int) -> "UserGameState":
        lookahead = self._reached()
        rng = game_state.generator(rng_states, row)
        for _ in range(MAX_PLIES):
            if lookahead.mover == OVER:
                return UserGameState(lookahead, self.seed, list(lookahead.history))
            lookahead.play(rng.choice(lookahead.legal))
        raise game_state.endless()

    def observation(self) -> Any:
        return self._reached().observation

    def knowledge(self) -> Hashable:
        return tuple(self.history)

    def _reached(self) -> LookaheadGame:
        self.lookahead.reach(self.seed, self.history)
        return self.lookahead


class UserGame(ReplayableGame):
    """One copy of a user's `Game`. `make_lookahead` gives another for search, if it can."""

    shows_own_view = True

    def __init__(self, game: Game, make_lookahead: Callable[[], LookaheadGame] | None) -> None:
        self._checked = CheckedGame(game)
        self._make_lookahead = make_lookahead

    def layout(self) -> EnvSpec:
        checked, game = self._checked, self._checked.game
        if (space := game.observation_space) is None:
            checked.start(0)
            try:
                first = np.array(checked.observation, np.float32)
            except (TypeError, ValueError):
                first = np.array(np.nan)
            if not np.isfinite(first).all():
                raise BrokenEnvError(
                    f"{checked.name}.reset() must return an array of numbers, not "
                    f"{brief(checked.observation)}. For anything else, set `observation_space`."
                )
            space = Box(-np.inf, np.inf, first.shape)
        groups = seat_groups(
            [(space, Discrete(checked.actions))] * checked.seats, separate_masks=True
        )
        hidden = hidden_by(game, checked.seats)
        env_spec = EnvSpec(groups, hidden=hidden, components=components.declared_by(game))
        return as_declared(env_spec, game)

    def rules(self) -> Rules | None:
        if self._make_lookahead is None or not self._checked.game.perfect_information:
            return None
        self._checked.start(0)
        # A pickle also counts the generators that were spawned.
        fixed = pickle.dumps(self._checked.game.rng) == pickle.dumps(np.random.default_rng(0))
        make = self._make_lookahead
        return Rules(
            UserGameState(make(), 0, []) if fixed else None,
            check_searchable=lambda: make().check_searchable(),
        )

    def position(self) -> UserGameState:
        assert self._make_lookahead is not None
        checked = self._checked
        position = UserGameState(self._make_lookahead(), checked.seed, list(checked.history))
        try:
            np.testing.assert_equal(position.observation(), checked.observation)
        except AssertionError:
            raise unrepeatable(checked.name) from None
        return position

    def start(self, seed: int, reseed: bool, writer: StepWriter) -> None:
        self._checked.start(seed)
        writer.alive[:] = True
        self._request_action(writer)

    def step(self, actions: dict[int, Any], writer: StepWriter) -> None:
        for seat, reward in enumerate(self._checked.play(actions[self._checked.mover])):
            writer.add_reward(seat, reward)
        if (game := self._checked.game).reward_components:
            writer.add_components({components.KEY: game.components()})
        self._request_action(writer)

    def symmetries(self) -> list[Symmetry]:
        listed = self._checked.game.symmetries()
        try:
            return [Symmetry(*(np.array(order, int).ravel() for order in each)) for each in listed]
        except (TypeError, ValueError):
            raise BrokenEnvError(
                f"{self._checked.name}.symmetries() must list pairs of lists of indices, not "
                f"{brief(listed)}."
            ) from None

    def text(self, seat: int | None) -> str | None:
        drawn = self._checked.game.render()
        return None if drawn is None else str(drawn)

    def _request_action(self, writer: StepWriter) -> None:
        checked = self._checked
        if checked.mover != OVER:
            mask = np.zeros(checked.actions, bool)
            mask[checked.legal] = True
            writer.request_action(checked.mover, checked.observation, mask)
