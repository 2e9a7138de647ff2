"""The description of a board that a page can draw, and a person can click."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from randori.base.errors import BrokenEnvError, brief

Place: TypeAlias = tuple[int, int]  # A row from the top, and a column from the left.
_MAX_SIDE, _MAX_LABEL = 50, 8


@dataclass(frozen=True)
class Board:
    """A grid of `cells`, as rows from the top. A game's `draw_board` returns one.

    A cell is a seat's number for a piece in its colour, a short text, a pair of the two, or None or
    -1 if it is empty. `clicks` says how an action is made on the board: "cells" if actions number
    the cells by rows, "columns" if they number the columns, or a function that gives the (row,
    column) to click for a legal action, or a list of those to click in turn. Any other action gets
    a button. In the `shape` "hex", each row lies half a cell to the right of the one above.
    """

    cells: Any
    clicks: Literal["cells", "columns"] | Callable[[int], Any] | None = "cells"
    shape: Literal["square", "hex"] = "square"


def board_data(board: Board, legal: Sequence[int]) -> dict[str, Any]:
    """A checked `board` as JSON, with each way to click one of the `legal` actions."""
    try:
        rows = [[_cell(each) for each in row] for row in board.cells]
        height, (width,) = len(rows), {len(row) for row in rows}
    except (AttributeError, TypeError, ValueError):
        raise BrokenEnvError(
            "draw_board() must return a randori.Board whose rows are equally long. A cell is a "
            f"seat, a text, a pair of the two, or None. It gave {brief(board)}."
        ) from None
    if not (0 < width <= _MAX_SIDE and height <= _MAX_SIDE) or board.shape not in ("square", "hex"):
        raise BrokenEnvError(
            f"A Board has 1 to {_MAX_SIDE} rows and columns, and the `shape` 'square' or 'hex'."
        )
    clicks = [
        {"action": action, "cells": path}
        for action in legal
        for path in _paths(board, action, height, width)
    ]
    return {"cells": rows, "shape": board.shape, "clicks": clicks}


def _cell(cell: Any) -> tuple[int | None, str]:
    """A cell's seat and text."""
    if cell is None or isinstance(cell, str):
        return None, (cell or "")[:_MAX_LABEL]
    seat, text = cell if isinstance(cell, tuple | list) else (cell, "")
    if seat != int(seat):
        raise ValueError
    return int(seat) if seat >= 0 else None, str(text)[:_MAX_LABEL]


def _paths(board: Board, action: int, height: int, width: int) -> list[list[Place]]:
    """The sequences of clicks that make `action`."""
    if board.clicks == "cells":
        return [[divmod(action, width)]] if action < height * width else []
    if board.clicks == "columns":
        return [[(row, action)] for row in range(height)] if action < width else []
    if board.clicks is None:
        return []
    if not callable(board.clicks):
        raise BrokenEnvError("A Board's `clicks` is 'cells', 'columns', a function or None.")
    given = board.clicks(action)
    try:
        places = np.array([] if given is None else given, int).reshape(-1, 2)
        if not ((places >= 0) & (places < (height, width))).all():
            raise ValueError
    except (TypeError, ValueError):
        raise BrokenEnvError(
            f"For action {action}, a Board's `clicks` gave {brief(given)}. It must give a (row, "
            "column) on the board, a list of those, or None."
        ) from None
    return [list(map(tuple, places.tolist()))] if len(places) else []
