"""The parsing of a game record's cells: moves, weights, ratings, the result and the split."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from randori.base.errors import UsageError, brief
from randori.datasets.chunks import BadReplayError, weight_for
from randori.datasets.settings import ExtractionSettings
from randori.envs.env import EnvSpec

DRAW = -1  # In place of a winning seat.
Converter = Callable[[Any], Iterable[int]]

_UNKNOWN = "", "*", "?", "-", "na", "n/a", "#n/a", "nan", "none", "null", "unknown", "unrated"
_DRAWS = "draw", "drawn", "tie", "d", "1/2-1/2", "1/2", "½-½", "½", "0.5-0.5", "0.5"
_WINS, _LOSSES = ("1-0", "win", "won", "w", "1", "+1"), ("0-1", "loss", "lost", "lose", "l", "-1")
_NAME_WINNERS = (
    "Say how the file names the players, in the order in which they move, and a draw: as in "
    "--set winners=white,black, or --set winners=1,-1 --set draw=0"
)
_AMBIGUOUS_NUMBERS = {
    "rating": "[1-3][.,][0-9]{3}|[0-9]{3,4},[0-9]{3,4}",
    "weight": "[1-9][0-9]{0,2},000",
}
_PLAIN_MOVES = re.compile("[0-9]{1,9}(?: [0-9]{1,9})+")
_HEX_NUMBER = re.compile("0[xX][0-9a-fA-F]{1,16}")
_YES = "1", "true", "yes", "y", "x", "t"
_NO = "", "0", "false", "no", "n", "f"
_IS_VALIDATION = dict.fromkeys(("validation", "validate", "valid", "val", "dev", "test"), True)
_IS_VALIDATION |= dict.fromkeys(("train", "training"), False)


class GameRecord(NamedTuple):
    """One game, as its record has it."""

    actions: list[int]
    first_move: int  # What the record calls action 0.
    weights: list[float]  # [player], in the order in which they move, or by seat with a `seed`.
    winner: str  # These two are empty if the record does not say.
    result: str
    validation: bool | None
    seed: int | None  # These two are only ever written by `record`.
    check: int | None
    random_steps: list[int]  # Whose moves were no player's choice, and so have no weight.
    names: Sequence[str] = ()  # The moves, if they are written as names. `actions` are then 0.


class CellReader:
    """A parser of the rows of records for a game with `env_spec`, whose moves may have names."""

    def __init__(
        self,
        env_spec: EnvSpec,
        settings: ExtractionSettings,
        converters: Mapping[str, Converter],
        has_names: bool = False,
    ) -> None:
        self._has_names = has_names
        self._env_spec = env_spec
        self._settings = settings
        self._converters = {normalised(version): each for version, each in converters.items()}
        action_specs = [group.actions for group in env_spec.groups]
        last = max(int(spec.leaves[0].starts) + spec.choices[0] - 1 for spec in action_specs)
        self._moves_are_digits = last + settings.moves_from <= 9  # So "408" may be three moves.
        self._weight_roles = {"weight", *(f"weight_{seat}" for seat in range(env_spec.seats))}
        self._team_of_seat = [team_of(env_spec, seat)[0] for seat in range(env_spec.seats)]
        self._names = list(map(normalised, settings.winners or ()))
        self._draw = normalised(settings.draw)
        if self._names and len(self._names) not in (env_spec.seats, len(set(self._team_of_seat))):
            raise UsageError(f"`winners` needs a name for each of the {env_spec.seats} players.")

    def read(self, cells: Mapping[str, Any]) -> GameRecord:
        """The game in `cells`, or a `BadReplayError`."""
        converter = self._converters.get(
            normalised(cells.get("version")), self._converters.get("*")
        )
        first = 0 if converter else self._settings.moves_from
        cell = cells.get("moves", "")
        moves = _converted(converter, cell) if converter and cell != "" else self._moves(cell)
        if not moves:
            raise BadReplayError("it has no moves")
        names = [move for move in moves if isinstance(move, str)]
        numbers = [0 if isinstance(move, str) else move - first for move in moves]
        return GameRecord(
            actions=numbers,
            first_move=first,
            weights=self._weights(cells),
            winner=self._outcome_word(cells.get("winner")),
            result=self._outcome_word(cells.get("result")),
            validation=_is_validation(cells),
            seed=_hex_number(cells.get("seed")),
            check=_hex_number(cells.get("check")),
            random_steps=_random_steps(cells.get("random_steps", "")),
            names=names,
        )

    def _moves(self, cell: Any) -> list[int] | list[str]:
        if isinstance(cell, str) and _PLAIN_MOVES.fullmatch(cell):  # The usual case, for speed.
            return list(map(int, cell.split()))
        words = cell if isinstance(cell, list) else re.findall(r"[^\s,;|\[\]]+", str(cell))
        if re.fullmatch(r"[0-9]([., ][0-9]+)?[eE]\+?[0-9]+", str(cell)):
            raise BadReplayError(
                f"a spreadsheet has rounded its moves to {brief(cell)}. Format the column as text"
            )
        if not isinstance(cell, list) and len(words) == 1:
            if re.fullmatch("[0-9]+(-[0-9]+)+", words[0]):
                words = words[0].split("-")
            elif self._moves_are_digits and words[0].removeprefix("'").isdecimal():
                words = list(words[0].removeprefix("'"))
            elif re.fullmatch("0[0-9]+", words[0]):
                raise BadReplayError(
                    f"{words[0]} may be one move or several. Separate them with spaces"
                )
        elif isinstance(cell, list) and float in map(type, cell):
            words = list(map(normalised, cell))
        with contextlib.suppress(ValueError):
            moves = list(map(int, map(str, words)))
            if max(map(abs, moves), default=0) < 10**9:
                return moves
        if self._has_names:
            return list(map(str, words))
        index = next(i for i, w in enumerate(words) if not re.fullmatch("-?[0-9]{1,9}", str(w)))
        raise BadReplayError(f"move {index + 1} is {brief(words[index])}, and not a move's number")

    def _weights(self, cells: Mapping[str, Any]) -> list[float]:
        weights = [1.0] * self._env_spec.seats
        if not self._weight_roles.isdisjoint(cells):
            weights = [1.0 if each is None else each for each in self._by_seat(cells, "weight")]
            if not 0 <= min(weights) <= max(weights) <= 1e9:
                raise BadReplayError(f"a weight must be from 0 to 1e9, not {brief(weights)}")
        if not self._settings.rating_weights:
            return weights
        ratings = self._by_seat(cells, "rating")
        return [w * weight_for(r, self._settings) for w, r in zip(weights, ratings, strict=True)]

    def _by_seat(self, cells: Mapping[str, Any], role: str) -> list[float | None]:
        seats = self._env_spec.seats
        given = cells.get(role)
        if isinstance(given, str) and not _has_thousands_mark(given):
            separators = r"[\s;/|\[\]]+" if given[0] != "[" else r"[\s,;\[\]]+"
            parts = [each for each in re.split(separators, given) if each]
            given = parts if len(parts) > 1 and normalised(given) not in _UNKNOWN else given
        common = given if isinstance(given, list) else [given] * seats
        if len(common) != seats:
            raise BadReplayError(f"its `{role}` has {len(common)} numbers, for {seats} seats")
        own = (cells.get(f"{role}_{seat}", each) for seat, each in enumerate(common))
        return [None if each is None else _number(each, role) for each in own]

    def _outcome_word(self, cell: Any) -> str:
        word = normalised(cell)
        is_unknown = word in _UNKNOWN and word != self._draw and word not in self._names
        return "" if is_unknown or self._env_spec.is_one_team else word

    def winners(self, game: GameRecord, first: int, draw: str, is_over: bool) -> set[int]:
        """The teams, by their lowest seats, that the record allows to have won, and perhaps DRAW.

        Seat `first` moved first, and `draw` is the file's score for a draw, if that is known. There
        is only one, unless the game `is_over` and so shows its own winner.
        """
        order = self._team_of_seat[first:] + self._team_of_seat[:first]
        allowed = {DRAW, *order}
        if game.winner:
            allowed &= self._by_winner(game.winner, order, game.seed is not None)
        if game.result:
            allowed &= self._by_result(game.result, order, self._draw or draw)
        if not allowed:
            raise BadReplayError(f"its winner, {game.winner}, contradicts its result")
        if is_over or len(allowed) == 1:
            return allowed
        if game.winner:
            raise UsageError(f"Seat {first} moves first, so `winner` is unclear. {_NAME_WINNERS}.")
        if DRAW in allowed:
            raise UsageError(
                "Its result, 0, may be a loss or a draw. Give --set draw=0.5 if games score 1, 0.5 "
                "and 0, or --set draw=0 if they score 1, 0 and -1."
            )
        raise BadReplayError("a loss does not say which seat won. Give a `winner` column")

    def _by_winner(self, word: str, order: list[int], is_recorded: bool) -> set[int]:
        if word in self._names:
            named = order if len(self._names) == len(order) else list(dict.fromkeys(order))
            return {named[self._names.index(word)]}
        if word in map(str, range(len(order))) and (is_recorded or not self._names):
            return {self._team_of_seat[int(word)]} | (set() if is_recorded else {order[int(word)]})
        is_number = re.fullmatch(r"[-+]?[0-9.]+", word)
        if word == self._draw or (word in _DRAWS and not is_number):
            return {DRAW}
        if is_number:  # That puts the file's other numbers in doubt too.
            raise UsageError(f"Its winner, {brief(word)}, is not a player. {_NAME_WINNERS}.")
        raise BadReplayError(f"its winner is {brief(word)}. {_NAME_WINNERS}")

    def _by_result(self, word: str, order: list[int], draw: str) -> set[int]:
        opponents = set(order) - {order[0]}
        if word in _WINS + _LOSSES:
            return {order[0]} if word in _WINS else opponents
        if word in _DRAWS or word == draw:
            return {DRAW}
        if word == "0":
            return opponents if draw else opponents | {DRAW}
        raise BadReplayError(
            f"its result is {brief(word)}. Write 1-0, 0-1 or draw, as UTF-8 text, since a "
            "spreadsheet may take those for dates. If it names who won, set `columns.winner` to it"
        )


def _random_steps(cell: Any) -> list[int]:
    words = re.findall(r"[^\s,\[\]]+", str(cell))
    if not all(re.fullmatch("[0-9]{1,9}", word) for word in words):
        raise BadReplayError(f"its `random_steps` are {brief(cell)}, and not numbers of steps")
    return list(map(int, words))


def team_of(env_spec: EnvSpec, seat: int) -> list[int]:
    """The seats of the team that `seat` is in."""
    return sorted(next((team for team in env_spec.teams if seat in team), [seat]))


def normalised(cell: Any) -> str:
    """A cell in lower case, with a number written as it would be before a spreadsheet had it."""
    return "" if cell is None else _normalise_text(str(cell))


@functools.lru_cache(256)
def _normalise_text(text: str) -> str:
    text = text.strip().casefold().replace(",", ".")
    text = re.sub(r" ?[-:\N{MINUS SIGN}\N{EN DASH}\N{EM DASH}] ?", "-", text)
    return re.sub(r"^(-?[0-9]+)\.0+$|^(0\.5)0+$", lambda found: found[1] or found[2], text)


def _has_thousands_mark(text: str) -> bool:
    return re.fullmatch(r"[1-9][\s'][0-9]{3}([.,][0-9]+)?", text) is not None


def _number(cell: Any, role: str) -> float | None:
    if (word := normalised(cell)) in _UNKNOWN:
        return None
    if isinstance(cell, str) and re.fullmatch(_AMBIGUOUS_NUMBERS[role], cell):
        raise BadReplayError(
            f"its {role} {cell} could be read in two ways. Leave out thousands separators, use a "
            "decimal point, and separate two numbers with a slash"
        )
    with contextlib.suppress(ValueError):
        number = float(re.sub(r"[\s']", "", word) if _has_thousands_mark(word) else word)
        if math.isfinite(number):
            return number
    raise BadReplayError(f"its {role} is {brief(cell)}, and not a number")


def _is_validation(cells: Mapping[str, Any]) -> bool | None:
    for role in ("split", "validation", "train"):
        if role in cells:
            if (word := normalised(cells[role])) in _IS_VALIDATION:
                return _IS_VALIDATION[word]
            if word not in ([""] if role == "split" else _YES + _NO):
                raise BadReplayError(f"its {role} is {brief(word)}. Write train or validation")
            return (word in _YES) != (role == "train")
    return None


def _hex_number(cell: Any) -> int | None:
    return int(cell, 16) if isinstance(cell, str) and _HEX_NUMBER.fullmatch(cell) else None


def _converted(converter: Converter, cell: Any) -> list[int]:
    name = getattr(converter, "__name__", "a converter")
    try:
        moves = list(converter(cell))
    except Exception as error:  # That is how a converter says that a record is bad.
        raise BadReplayError(f"{name} raised {brief(error)}") from None
    for index, move in enumerate(moves):
        if not isinstance(move, int | np.integer) or abs(move) >= 10**9:
            raise BadReplayError(f"{name} gave {brief(move)} for move {index + 1}")
    return moves
