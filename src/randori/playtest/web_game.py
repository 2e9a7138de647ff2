"""A person's games against a player, as the page asks for them. It knows no HTTP.

All that the page is told comes from `WebGame.view`, which gives only what the person may know.
"""

import contextlib
import logging
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from randori.agents.dispatch import analyse
from randori.agents.legality import legal_actions
from randori.agents.options import PlayerOptions
from randori.agents.player import NamedPlayer
from randori.base.errors import RandoriError, UsageError
from randori.base.types import State
from randori.collect.lineups import lineups_against
from randori.collect.outcomes import MAX_GAME_STEPS
from randori.collect.runner import require_fit
from randori.datasets.record_writing import format_rows, winner_of
from randori.envs.env import Env
from randori.evaluation.games import GameResults
from randori.evaluation.playthrough import Playthrough
from randori.maths.rng import Purpose, derive, spawn
from randori.players.scripts import RandomPlayer
from randori.playtest.frames import frame_of
from randori.registry.players import PlayerSpec
from randori.storage.outputs import Output

LEVELS = {0.2: "Beginner", 0.4: "Easy", 0.6: "Medium", 0.8: "Hard", 1.0: "Best"}

log = logging.getLogger(__name__)


class WebGame:
    """One game at a time in `env`. Each in which the person has moved is a row of `output`."""

    def __init__(
        self,
        env: Env,
        player: PlayerSpec,
        greedy: bool,
        seats: Sequence[int] | None,
        seed: int,
        output: Output,
    ) -> None:
        self._env, self._player, self._greedy = env, player, greedy
        self._seed, self._output = seed, output
        pair = [NamedPlayer("human", RandomPlayer(env)), player.seat(env)]
        lineups = lineups_against(env.layout, pair, seats)
        self.sides: list[list[int]] = [np.flatnonzero(each == 0).tolist() for each in lineups]
        strength = 1.0 if player.options.strength is None else float(player.options.strength)
        self.levels = dict(sorted(({strength: f"Strength {strength:g}"} | LEVELS).items()))
        self._adviser = player.with_options(PlayerOptions(strength=1)).seat(env)
        self._adviser = self._adviser._replace(name="adviser", greedy=False)
        self._rows: dict[int, dict[str, Any]] = {}  # By the game's number.
        self._number = -1
        self._problem: str | None = None
        # It rises with each change, so that no stale page can move, even an earlier server's.
        self.version = time.time_ns() // 10**6
        self.begin(0, strength)

    def begin(self, side: int, strength: float) -> None:
        """Begin a new game, with the person in the seats `sides[side]`."""
        spec = self._player.with_options(PlayerOptions(strength=strength))
        self._opponent = spec.seat(self._env, self._greedy)
        seed = derive(self._seed, Purpose.DATA, self._number + 1)
        self._game = Playthrough(self._env, int(spawn(seed, 1)[0]), seed, self.sides[side][0])
        self._number += 1
        self._side, self._strength, self._own = side, strength, self.sides[side]
        self._frame: State = {}
        self._changed()

    def move(self, action: int) -> None:
        """Make the person's move."""
        if not self._is_own_turn or action not in self._game.state.legal():
            raise UsageError("That move is not legal now.")
        with self._restoring():
            self._game.play(action)
        self._changed()

    def reply(self) -> None:
        """Let the player move: once if that can be seen, and otherwise until the person's turn."""
        game = self._game
        for _ in range(MAX_GAME_STEPS):
            if game.is_over or self._is_own_turn:
                break
            with self._restoring():
                game.play_for(self._opponent)
            if self._env.layout.hidden is False and not game.state.chosen_count:
                break
        self._changed()

    def undo(self) -> None:
        """Take back the person's last move, and all that followed."""
        if self._is_revealed:
            raise UsageError("This game has shown what was hidden. Begin a new one.")
        if not (own := self._own_moves()):
            raise UsageError("You have no move to take back.")
        self._rewind(own[-1])
        self._changed()

    def advice(self) -> State:
        """The player's best move, probabilities and value, if it sat in the person's seat."""
        if not (self._is_own_turn and self._can_advise):
            raise UsageError("There is advice only on your turn, in a seat that the agent plays.")
        turn = self._game.turn_for(self._adviser)
        found = analyse(self._adviser, turn)
        first = int(turn.group.actions.leaves[0].starts)
        value = float(found.values[0])
        return {
            "action": int(found.best[0]) + first,
            "probabilities": {
                a: float(found.probabilities[0, a - first]) for a in legal_actions(turn, 0)
            },
            "value": None if math.isnan(value) else value,
        }

    def view(self) -> State:
        """All that the page shows."""
        game, is_own_turn = self._game, self._is_own_turn
        shows_all = game.is_over or self._env.layout.hidden is False
        settled = len(game.moves) - game.state.chosen_count
        moves = [
            {"seat": move.seat, "name": move.name, "chance": move.chance if shows_all else []}
            for index, move in enumerate(game.moves)
            if move.seat in self._own or (index < settled and (shows_all or move.is_public))
        ]
        legal = game.state.legal() if is_own_turn else []
        return {
            "version": self.version,
            "seats": self._env.layout.seats,
            "sides": self.sides,
            "side": self._side,
            "levels": list(self.levels.items()),
            "strength": self._strength,
            "status": "over" if game.is_over else "yours" if is_own_turn else "waiting",
            "frame": self._frame,
            "legal": [{"action": action, "name": game.name_of(action)} for action in legal],
            "moves": moves,
            "result": self._result() if game.is_over else None,
            "can_undo": bool(self._own_moves()) and not self._is_revealed,
            "can_advise": is_own_turn and self._can_advise,
            "problem": self._problem,
        }

    @property
    def saved_games(self) -> int:
        """How many games are in the file."""
        return len(self._rows)

    @property
    def _is_own_turn(self) -> bool:
        return self._game.state.mover() in self._own

    @property
    def _can_advise(self) -> bool:
        seat = self._game.state.mover()
        try:
            require_fit(self._adviser, self._env.layout.group_of(seat), [seat])
        except UsageError:
            return False
        return True

    def _rewind(self, count: int) -> None:
        try:
            self._game.rewind(count)
        except Exception:
            self.begin(self._side, self._strength)  # The old one is saved, but cannot go on.
            raise

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        """A context for one move. If that fails, the game goes back to just before it."""
        try:
            yield
        except Exception:
            with contextlib.suppress(Exception):  # The first failure is the one to report.
                self._rewind(len(self._game.moves))
            raise

    @property
    def _is_revealed(self) -> bool:
        """Whether a game with hidden information has ended, and so has shown it."""
        return self._game.is_over and self._env.layout.hidden is True

    def _own_moves(self) -> list[int]:
        return [index for index, move in enumerate(self._game.moves) if move.seat in self._own]

    def _result(self) -> State:
        returns = self._game.state.returns
        own = np.isin(range(len(returns)), self._own)
        games = GameResults(returns[None], own[None], np.zeros(1), np.zeros(1))
        outcome = None if self._env.layout.is_one_team else int(games.outcomes[0])
        shows_all = self._env.layout.hidden is False
        return {"outcome": outcome, "returns": returns.tolist(), "was_hidden": not shows_all}

    def _changed(self) -> None:
        game = self._game
        self.version += 1
        self._save()  # First, since the game's own drawing may fail.
        if self._is_own_turn:
            self._frame = frame_of(game, game.state.mover())
        elif game.is_over or self._env.layout.hidden is False:
            self._frame = frame_of(game, None) or self._frame

    def _save(self) -> None:
        game, layout = self._game, self._env.layout
        settled = game.moves[: len(game.moves) - game.state.chosen_count]
        before = self._rows.pop(self._number, None)
        if any(move.seat in self._own for move in settled):
            row: dict[str, Any] = {"moves": [move.action for move in settled]}
            if not layout.is_one_team:
                row["winner"] = winner_of(game.state.returns, layout) if game.is_over else None
            row |= {f"weight_{seat}": int(seat in self._own) for seat in range(layout.seats)}
            self._rows[self._number] = row | {"seed": hex(game.env_seed), "level": self._strength}
        if before == self._rows.get(self._number):
            return
        rows, suffix = list(self._rows.values()), self._output.path.suffix.lower()
        try:
            self._output.rewrite(format_rows(rows, suffix, with_header=True) if rows else b"")
            self._problem = None
        except RandoriError as error:  # The game goes on, and the next move tries again.
            log.warning("%s", error)
            self._problem = f"This game is not saved yet. {error}"
