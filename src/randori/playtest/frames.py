"""A position as a page draws it: its board, or else its text, its picture or its observation."""

import base64
import contextlib
import io
import re

import numpy as np

from randori.base.errors import UsageError
from randori.base.types import State
from randori.envs.board import board_data
from randori.envs.env import Presentable, Renderable, TextRenderable
from randori.evaluation.playthrough import Playthrough

_MAX_CHARACTERS = 20_000
_MAX_PIXELS = 640, 640


def frame_of(game: Playthrough, viewer: int | None) -> State:
    """The position as the seat `viewer` may see it, who is to move, or as a spectator does."""
    env, state = game.env, game.state
    if isinstance(env, Presentable) and (board := env.board(0)) is not None:
        return {"board": board_data(board, [] if game.is_over else state.legal())}
    if isinstance(env, TextRenderable) and (text := env.text(0, viewer)) is not None:
        return {"text": _plain(text)}
    with contextlib.suppress(UsageError):  # It has no pictures after all.
        if isinstance(env, Renderable) and env.layout.shows_all(viewer):
            return {"picture": _data_url(env.render(0))}
    if game.is_over:
        return {}
    with np.printoptions(precision=3, suppress=True):
        return {"text": _plain(str(state.observation()))}


def _plain(text: str) -> str:
    """`text` without a terminal's colours, or anything that UTF-8 cannot hold."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", text[:_MAX_CHARACTERS]).expandtabs().strip("\n")
    return text.encode(errors="replace").decode()


def _data_url(picture: np.ndarray) -> str:
    from PIL import Image

    image, file = Image.fromarray(picture), io.BytesIO()
    image.thumbnail(_MAX_PIXELS)
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
