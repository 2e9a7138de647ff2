"""The rendering of an environment in a terminal."""

import contextlib
import sys

import numpy as np

from randori.base.errors import UsageError
from randori.base.text import printable
from randori.base.types import Array
from randori.envs.env import Env, Renderable, TextRenderable

_COLUMNS, _ROWS = 64, 20
_SHADES = np.array(list(" .:-=+*#%@"))


class Drawing(str):
    """Text whose escape codes are ours, and so may reach the terminal."""


def draw(env: Env, copy: int, seat: int | None) -> str | None:
    """One copy as `seat` sees it: its own text, or else its picture made of characters."""
    if isinstance(env, TextRenderable) and (text := env.text(copy, seat)) is not None:
        return text
    with contextlib.suppress(UsageError):  # It has no pictures after all.
        if isinstance(env, Renderable) and env.layout.shows_all(seat):
            return _in_characters(env.render(copy))
    return None


def label(action: object, name: str | None) -> str:
    """An action with its name."""
    return " ".join(str(action).split()) + (f" {name}" if name else "")


def say(text: str, end: str = "\n") -> None:
    """Write `text`, with anything in it that could steer the terminal spelled out."""
    if not isinstance(text, Drawing):
        text = "\n".join(map(printable, text.expandtabs().split("\n")))
    print(text, end=end, flush=True)


def _in_characters(picture: Array) -> Drawing:
    from PIL import Image

    image = Image.fromarray(picture)
    image.thumbnail((_COLUMNS, 2 * _ROWS), Image.Resampling.BOX)  # A character is two pixels high.
    pixels = np.array(image)
    pixels = np.concatenate([pixels, pixels[-1:]])[: (len(pixels) + 1) // 2 * 2]
    upper, lower = pixels[::2], pixels[1::2]
    if sys.stdout.isatty():
        cell = "\x1b[38;2;{};{};{};48;2;{};{};{}m\N{UPPER HALF BLOCK}".format
        cells = np.concatenate([upper, lower], axis=2).tolist()
        return Drawing("\n".join("".join(cell(*each) for each in row) + "\x1b[0m" for row in cells))
    grey = upper.mean(axis=2) + lower.mean(axis=2)
    ink = np.abs(grey - np.median(grey))
    shades = _SHADES[np.rint(ink / max(ink.max(), 1) * (len(_SHADES) - 1)).astype(int)]
    return Drawing("\n".join("".join(row).rstrip() for row in shades))
