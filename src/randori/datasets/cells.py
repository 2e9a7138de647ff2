"""What the cells of a game's record mean."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from randori.base.errors import brief
from randori.datasets.harvest import BadReplayError, weight_for
from randori.envs.shape import Layout
from randori.experience.data_settings import Extraction

DRAW = -1  # In place of a winning seat.
Converter = Callable[[Any], Iterable[int]]

_UNKNOWN = "", "*", "?", "-", "na", "n/a", "#n/a", "nan", "none", "null", "unknown", "unrated"
_DRAWS = "draw", "drawn", "tie", "d", "1/2-1/2", "1/2", "½-½", "½", "0.5-0.5", "0.5"
_RESULTS = dict.fromkeys(("1-0", "win", "won", "w", "1", "+1"), 1) | dict.fromkeys(_DRAWS, 0)
_RESULTS |= dict.fromkeys(("0-1", "loss", "lost", "lose", "l", "-1"), -1)
_DOUBTFUL = {"rating": "[1-3][.,][0-9]{3}|[0-9]{3,4},[0-9]{3,4}", "weight": "[1-9][0-9]{0,2},000"}
_PLAIN_MOVES = re.compile("[0-9]{1,9}(?: [0-9]{1,9})+")
_OWN_NUMBER = re.compile("0[xX][0-9a-fA-F]{1,16}")
_YES = "1", "true", "yes", "y", "x", "t"
_NO = "", "0", "false", "no", "n", "f"
_SIDES = dict.fromkeys(("validation", "validate", "valid", "val", "dev", "test"), True)
_SIDES |= dict.fromkeys(("train", "training"), False)


class Replay(NamedTuple):
    """One game, as its record has it."""

    actions: list[int]
    first_move: int  # What the record calls action 0.
    weights: list[float]  # [seat]
    winner: int | None  # A seat, or DRAW, or None if the record does not say.
    validation: bool | None
    seed: int | None  # These two are only ever written by `record`.
    check: int | None
    random_steps: list[int]  # Whose moves were no player's choice, and so have no weight.


class CellReader:
    """Reads the records of a game with `layout`."""

    def __init__(
        self, layout: Layout, options: Extraction, converters: Mapping[str, Converter]
    ) -> None:
        self._layout, self._options = layout, options
        self._converters = {_word(version): each for version, each in converters.items()}
        forms = [group.actions for group in layout.groups]
        last = max(int(form.leaves[0].starts) + form.choices[0] - 1 for form in forms)
        self._has_digits = last + options.moves_from <= 9  # So moves may be run together.
        self._weight_roles = {"weight", *(f"weight_{seat}" for seat in range(layout.seats))}
        rivals = [seat for seat in range(layout.seats) if seat not in team_of(layout, 0)]
        self._rival = rivals[0] if rivals and team_of(layout, rivals[0]) == rivals else None

    def read(self, cells: Mapping[str, Any], zero_is_draw: bool) -> Replay:
        """The game in `cells`, or a `BadReplayError`."""
        if "moves" not in cells:
            raise BadReplayError("it has no moves")
        converters = self._converters
        converter = converters and converters.get(_word(cells.get("version")), converters.get("*"))
        first = 0 if converter else self._options.moves_from
        moves = _converted(converter, cells["moves"]) if converter else self._moves(cells["moves"])
        if not moves:
            raise BadReplayError("it has no moves")
        return Replay(
            actions=[move - first for move in moves] if first else moves,
            first_move=first,
            weights=self._weights(cells),
            winner=self._winner(cells, zero_is_draw),
            validation=_is_validation(cells),
            seed=_own_number(cells.get("seed")),
            check=_own_number(cells.get("check")),
            random_steps=_random_steps(cells.get("random_steps", "")),
        )

    def _moves(self, cell: Any) -> list[int]:
        if isinstance(cell, str) and _PLAIN_MOVES.fullmatch(cell):  # The usual case, for speed.
            return list(map(int, cell.split()))
        words = cell if isinstance(cell, list) else re.findall(r"[^\s,;|\[\]]+", str(cell))
        if not isinstance(cell, list) and len(words) == 1:
            if re.fullmatch(r"[0-9](\.[0-9]+)?[eE]\+?[0-9]+", words[0]):
                raise _made_a_number(cell)
            if re.fullmatch("[0-9]+(-[0-9]+)+", words[0]):
                words = words[0].split("-")
            elif self._has_digits and words[0].removeprefix("'").isdecimal():
                words = list(words[0].removeprefix("'"))
        elif re.fullmatch(r"[0-9],[0-9]+[eE]\+?[0-9]+", str(cell)):
            raise _made_a_number(cell)
        elif isinstance(cell, list) and float in map(type, cell):
            words = list(map(_word, cell))
        try:
            moves = list(map(int, map(str, words)))
            if max(map(abs, moves), default=0) < 10**9:
                return moves
        except ValueError:
            pass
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
            given = parts if len(parts) > 1 and _word(given) not in _UNKNOWN else given
        common = given if isinstance(given, list) else [given] * seats
        if len(common) != seats:
            raise BadReplayError(f"its `{role}` has {len(common)} numbers, for {seats} seats")
        own = (cells.get(f"{role}_{seat}", each) for seat, each in enumerate(common))
        return [None if each is None else _number(each, role) for each in own]

    def _winner(self, cells: Mapping[str, Any], zero_is_draw: bool) -> int | None:
        if self._layout.is_one_team:
            return None
        if (word := _word(cells.get("winner"))) not in _UNKNOWN:
            if word in _DRAWS or word == "-1":
                return DRAW
            if not (word.isdecimal() and len(word) < 5 and int(word) < self._layout.seats):
                raise BadReplayError(
                    f"its winner is {brief(word)}. Write a seat, counted from 0, or draw"
                )
            return int(word)
        if (word := _word(cells.get("result"))) in _UNKNOWN:
            return None
        if (score := (0 if zero_is_draw else -1) if word == "0" else _RESULTS.get(word)) is None:
            raise BadReplayError(
                f"its result is {brief(cells['result'])}. Write 1-0, 0-1 or draw, in a column of "
                "text, since a spreadsheet may take those for dates"
            )
        if score < 0 and self._rival is None:
            raise BadReplayError("a loss does not say which seat won. Give a `winner` column")
        return {1: 0, 0: DRAW, -1: self._rival}[score]


def _random_steps(cell: Any) -> list[int]:
    words = re.findall(r"[^\s,\[\]]+", str(cell))
    if not all(re.fullmatch("[0-9]{1,9}", word) for word in words):
        raise BadReplayError(f"its `random_steps` are {brief(cell)}, and not numbers of steps")
    return list(map(int, words))


def team_of(layout: Layout, seat: int) -> list[int]:
    """`seat` and its partners."""
    return sorted(next((team for team in layout.teams if seat in team), [seat]))


class Habits(NamedTuple):
    """What only many rows of a file can show."""

    zero_is_draw: bool  # It scores a game 1, 0 or -1, and not 1, 0.5 or 0.
    roles: set[str]  # Of the columns that hold anything.
    winners: set[str]  # The seats that are said to have won.
    rounded: bool  # Moves that are run together have only zeros after 15 digits.
    unzeroed: bool  # None of them begins with a zero.

    @classmethod
    def of(cls, rows: Iterable[Mapping[str, Any]]) -> "Habits":
        """Those of these rows' cells."""
        scale, roles, starts, tails = None, set[str](), list[str](), list[bool]()
        winners = set[str]()
        for cells in rows:
            roles.update(cells)
            winners.add(str(cells.get("winner"))[:9])
            if scale is None and "result" in cells:
                scale = {"-1": True, "0.5": False}.get(_word(cells["result"]))
            if len(moves := str(cells.get("moves"))) > 2 and moves.isdecimal():
                starts.append(moves[0])
                tails += [not moves[15:].strip("0")] if len(moves) > 17 else []
        rounded, unzeroed = len(tails) > 2 and all(tails), len(starts) > 50 and "0" not in starts
        return cls(bool(scale), roles, set(map(_word, winners)), rounded, unzeroed)


def _word(cell: Any) -> str:
    """A cell in lower case, with a number written as it would be before a spreadsheet had it."""
    return "" if cell is None else _plain(str(cell))


@functools.lru_cache(256)
def _plain(text: str) -> str:
    text = text.strip().casefold()
    text = text.replace(",", ".").replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-")
    return re.sub(r"^(-?[0-9]+)\.0+$|^(0\.5)0+$", lambda found: found[1] or found[2], text)


def _is_grouped(text: str) -> bool:
    return re.fullmatch(r"[1-9][\s'][0-9]{3}([.,][0-9]+)?", text) is not None


def _number(cell: Any, role: str) -> float | None:
    if (word := _word(cell)) in _UNKNOWN:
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
            if (word := _word(cells[role])) in _SIDES:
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


def _made_a_number(cell: Any) -> BadReplayError:
    return BadReplayError(
        f"a spreadsheet has rounded its moves to {brief(cell)}. Format the column as text"
    )
