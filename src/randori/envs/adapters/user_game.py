"""The adapter for a user's `Game`."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from randori.base.errors import BrokenEnvError, brief
from randori.envs import reward_components as components
from randori.envs.adapters.checked_game import CheckedGame
from randori.envs.adapters.hidden_chance import unrepeatable
from randori.envs.adapters.lookahead import Lookahead
from randori.envs.adapters.python_games import ReplayableGame, StepWriter, hidden_by, seat_groups
from randori.envs.adapters.user_game_state import UserGameState, View
from randori.envs.board import Board
from randori.envs.env import EnvSpec, Symmetry
from randori.envs.game import Game, defines, is_searchable
from randori.envs.game_state import OVER, Rules
from randori.envs.symmetries import as_symmetries
from randori.envs.teams import as_declared


class UserGame(ReplayableGame):
    """One copy of a user's `Game`. `get_lookahead` gives the one for searches, if there can be."""

    shows_own_view = True

    def __init__(self, game: Game, get_lookahead: Callable[[], Lookahead] | None) -> None:
        self._checked = CheckedGame(game)
        self._get_lookahead = get_lookahead
        # The latest position that was asked for, its number of moves, and its generator's twin.
        self._followed: tuple[UserGameState, int, np.random.Generator] | None = None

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
        env_spec = components.with_components(EnvSpec(groups, hidden=hidden), game)
        return as_declared(env_spec, game)

    def rules(self) -> Rules | None:
        game, get = self._checked.game, self._get_lookahead
        if get is None or not is_searchable(game):
            return None
        self._checked.start(0)
        # A pickle also counts the generators that were spawned.
        is_fixed = pickle.dumps(game.rng) == pickle.dumps(np.random.default_rng(0))

        def start() -> UserGameState:
            return get().start(0, np.random.default_rng(0))

        return Rules(
            start if is_fixed and game.perfect_information else None,
            check_searchable=lambda: get().check_searchable(),
            can_resample=defines(game, "resample"),
        )

    def position(self) -> UserGameState:
        assert self._get_lookahead is not None
        checked, lookahead = self._checked, self._get_lookahead()
        if self._followed is None:
            rng = np.random.default_rng(checked.seed)
            self._followed = lookahead.start(checked.seed, rng), 0, rng
        (position, count, rng), self._followed = self._followed, None
        for action in checked.history[count:]:
            if action not in position.legal():
                break
            position = position.follow(action, rng)
        if View.of(position) != View.of(checked):
            if lookahead.replays_to(checked):
                raise lookahead.divergence_error(checked.seed, checked.history)
            raise unrepeatable(checked.name, checked.seed, checked.history)
        self._followed = position, len(checked.history), rng
        return position

    def episode(self) -> tuple[int, list[int]]:
        return self._checked.seed, self._checked.history

    def position_after(self, episode: tuple[int, list[int]]) -> UserGameState:
        (seed, moves), checked = episode, self._checked
        if seed != checked.seed or checked.history != moves[: len(checked.history)]:
            checked.start(seed)
            self._followed = None
        for action in moves[len(checked.history) :]:
            checked.play(action)
        return self.position()

    def start(self, seed: int, reseed: bool, writer: StepWriter) -> None:
        self._checked.start(seed)
        self._followed = None
        writer.alive[:] = True
        self._request_action(writer)

    def step(self, actions: dict[int, Any], writer: StepWriter) -> None:
        for seat, reward in enumerate(self._checked.play(actions[self._checked.mover])):
            writer.add_reward(seat, reward)
        if (game := self._checked.game).reward_components:
            writer.add_components({components.KEY: game.components()})
        self._request_action(writer)

    def symmetries(self) -> list[Symmetry]:
        return as_symmetries(self._checked.name, self._checked.game.symmetries())

    def text(self, seat: int | None) -> str | None:
        drawn = self._checked.game.render()
        return None if drawn is None else str(drawn)

    def action_name(self, seat: int, action: int) -> str | None:
        name = self._checked.game.action_name(action)
        return None if name is None else str(name)

    def board(self) -> Board | None:
        return self._checked.game.draw_board()

    def is_public(self, action: int, viewer: int) -> bool:
        return bool(self._checked.game.is_public(action))

    def _request_action(self, writer: StepWriter) -> None:
        checked = self._checked
        if checked.mover != OVER:
            writer.request_one_of(checked.mover, checked.observation, checked.legal)
