"""What the cells of a game's record mean."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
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
_DOUBTFUL = {"rating": "[1-3][.,][0-9]{3}|[0-9]{3,4},[0-9]{3,4}", "weight": "[1-9][0-9]{0,2},000"}
_PLAIN_MOVES = re.compile("[0-9]{1,9}(?: [0-9]{1,9})+")
_OWN_NUMBER = re.compile("0[xX][0-9a-fA-F]{1,16}")
_YES = "1", "true", "yes", "y", "x", "t"
_NO = "", "0", "false", "no", "n", "f"
_SIDES = dict.fromkeys(("validation", "validate", "valid", "val", "dev", "test"), True)
_SIDES |= dict.fromkeys(("train", "training"), False)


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


class CellReader:
    """Reads the records of a game with `layout`."""

    def __init__(
        self, layout: EnvSpec, options: ExtractionSettings, converters: Mapping[str, Converter]
    ) -> None:
        self._layout, self._options = layout, options
        self._converters = {word_of(version): each for version, each in converters.items()}
        forms = [group.actions for group in layout.groups]
        last = max(int(form.leaves[0].starts) + form.choices[0] - 1 for form in forms)
        self._has_digits = last + options.moves_from <= 9  # So moves may be run together.
        self._weight_roles = {"weight", *(f"weight_{seat}" for seat in range(layout.seats))}
        self._sides = [team_of(layout, seat)[0] for seat in range(layout.seats)]
        self._names, self._draw = list(map(word_of, options.winners or ())), word_of(options.draw)
        if self._names and len(self._names) not in (layout.seats, len(set(self._sides))):
            raise UsageError(f"`winners` needs a name for each of the {layout.seats} players.")

    def read(self, cells: Mapping[str, Any]) -> GameRecord:
        """The game in `cells`, or a `BadReplayError`."""
        converter = self._converters.get(word_of(cells.get("version")), self._converters.get("*"))
        first, cell = 0 if converter else self._options.moves_from, cells.get("moves", "")
        moves = _converted(converter, cell) if converter and cell != "" else self._moves(cell)
        if not moves:
            raise BadReplayError("it has no moves")
        return GameRecord(
            actions=[move - first for move in moves] if first else moves,
            first_move=first,
            weights=self._weights(cells),
            winner=self._claim(cells.get("winner")),
            result=self._claim(cells.get("result")),
            validation=_is_validation(cells),
            seed=_own_number(cells.get("seed")),
            check=_own_number(cells.get("check")),
            random_steps=_random_steps(cells.get("random_steps", "")),
        )

    def _moves(self, cell: Any) -> list[int]:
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
            elif self._has_digits and words[0].removeprefix("'").isdecimal():
                words = list(words[0].removeprefix("'"))
            elif re.fullmatch("0[0-9]+", words[0]):
                raise BadReplayError(f"{words[0]} may be one move or several. Part them by spaces")
        elif isinstance(cell, list) and float in map(type, cell):
            words = list(map(word_of, cell))
        with contextlib.suppress(ValueError):
            moves = list(map(int, map(str, words)))
            if max(map(abs, moves), default=0) < 10**9:
                return moves
        place = next(i for i, w in enumerate(words) if not re.fullmatch("-?[0-9]{1,9}", str(w)))
        raise BadReplayError(f"move {place + 1} is {brief(words[place])}, and not a move's number")

    def _weights(self, cells: Mapping[str, Any]) -> list[float]:
        weights = [1.0] * self._layout.seats
        if not self._weight_roles.isdisjoint(cells):
            weights = [1.0 if each is None else each for each in self._by_seat(cells, "weight")]
            if not 0 <= min(weights) <= max(weights) <= 1e9:
                raise BadReplayError(f"a weight must be from 0 to 1e9, not {brief(weights)}")
        if not self._options.rating_weights:
            return weights
        ratings = self._by_seat(cells, "rating")
        return [w * weight_for(r, self._options) for w, r in zip(weights, ratings, strict=True)]

    def _by_seat(self, cells: Mapping[str, Any], role: str) -> list[float | None]:
        seats, given = self._layout.seats, cells.get(role)
        if isinstance(given, str) and not _is_grouped(given):
            marks = r"[\s;/|\[\]]+" if given[0] != "[" else r"[\s,;\[\]]+"
            parts = [each for each in re.split(marks, given) if each]
            given = parts if len(parts) > 1 and word_of(given) not in _UNKNOWN else given
        common = given if isinstance(given, list) else [given] * seats
        if len(common) != seats:
            raise BadReplayError(f"its `{role}` has {len(common)} numbers, for {seats} seats")
        own = (cells.get(f"{role}_{seat}", each) for seat, each in enumerate(common))
        return [None if each is None else _number(each, role) for each in own]

    def _claim(self, cell: Any) -> str:
        word = word_of(cell)
        is_unknown = word in _UNKNOWN and word != self._draw and word not in self._names
        return "" if is_unknown or self._layout.is_one_team else word

    def winners(self, game: GameRecord, first: int, draw: str, is_over: bool) -> set[int]:
        """The sides, by their lowest seats, that the record allows to have won, and perhaps DRAW.

        Seat `first` moved first, and `draw` is the file's score for a draw, if that is known.
        There is only one, unless the game `is_over` and so shows its own winner.
        """
        order = self._sides[first:] + self._sides[:first]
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
            return {self._sides[int(word)]} | (set() if is_recorded else {order[int(word)]})
        is_number = re.fullmatch(r"[-+]?[0-9.]+", word)
        if word == self._draw or (word in _DRAWS and not is_number):
            return {DRAW}
        if is_number:  # That puts the file's other numbers in doubt too.
            raise UsageError(f"Its winner, {brief(word)}, is no player. {_NAME_WINNERS}.")
        raise BadReplayError(f"its winner is {brief(word)}. {_NAME_WINNERS}")

    def _by_result(self, word: str, order: list[int], draw: str) -> set[int]:
        rivals = set(order) - {order[0]}
        if word in _WINS + _LOSSES:
            return {order[0]} if word in _WINS else rivals
        if word in _DRAWS or word == draw:
            return {DRAW}
        if word == "0":
            return rivals if draw else rivals | {DRAW}
        raise BadReplayError(
            f"its result is {brief(word)}. Write 1-0, 0-1 or draw, as UTF-8 text, since a "
            "spreadsheet may take those for dates. If it names who won, set `columns.winner` to it"
        )


def _random_steps(cell: Any) -> list[int]:
    words = re.findall(r"[^\s,\[\]]+", str(cell))
    if not all(re.fullmatch("[0-9]{1,9}", word) for word in words):
        raise BadReplayError(f"its `random_steps` are {brief(cell)}, and not numbers of steps")
    return list(map(int, words))


def team_of(layout: EnvSpec, seat: int) -> list[int]:
    """`seat` and its partners."""
    return sorted(next((team for team in layout.teams if seat in team), [seat]))


def word_of(cell: Any) -> str:
    """A cell in lower case, with a number written as it would be before a spreadsheet had it."""
    return "" if cell is None else _plain(str(cell))


@functools.lru_cache(256)
def _plain(text: str) -> str:
    text = text.strip().casefold().replace(",", ".")
    text = re.sub(r" ?[-:\N{MINUS SIGN}\N{EN DASH}\N{EM DASH}] ?", "-", text)
    return re.sub(r"^(-?[0-9]+)\.0+$|^(0\.5)0+$", lambda found: found[1] or found[2], text)


def _is_grouped(text: str) -> bool:
    return re.fullmatch(r"[1-9][\s'][0-9]{3}([.,][0-9]+)?", text) is not None


def _number(cell: Any, role: str) -> float | None:
    if (word := word_of(cell)) in _UNKNOWN:
        return None
    if isinstance(cell, str) and re.fullmatch(_DOUBTFUL[role], cell):
        raise BadReplayError(
            f"its {role} {cell} could be read in two ways. Leave out any mark for thousands, put a "
            "point before decimals, and part two numbers with a slash"
        )
    with contextlib.suppress(ValueError):
        number = float(re.sub(r"[\s']", "", word) if _is_grouped(word) else word)
        if math.isfinite(number):
            return number
    raise BadReplayError(f"its {role} is {brief(cell)}, and not a number")


def _is_validation(cells: Mapping[str, Any]) -> bool | None:
    for role in ("split", "validation", "train"):
        if role in cells:
            if (word := word_of(cells[role])) in _SIDES:
                return _SIDES[word]
            if word not in ([""] if role == "split" else _YES + _NO):
                raise BadReplayError(f"its {role} is {brief(word)}. Write train or validation")
            return (word in _YES) != (role == "train")
    return None


def _own_number(cell: Any) -> int | None:
    return int(cell, 16) if isinstance(cell, str) and _OWN_NUMBER.fullmatch(cell) else None


def _converted(converter: Converter, cell: Any) -> list[int]:
    name = getattr(converter, "__name__", "a converter")
    try:
        moves = list(converter(cell))
    except Exception as error:  # That is how a converter says that a record is bad.
        raise BadReplayError(f"{name} raised {brief(error)}") from None
    for place, move in enumerate(moves):
        if not isinstance(move, int | np.integer) or abs(move) >= 10**9:
            raise BadReplayError(f"{name} gave {brief(move)} for move {place + 1}")
    return moves
