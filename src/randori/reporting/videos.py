"""One episode, small enough to put in a page: as moving pictures, or else as text."""

import base64
import io
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from PIL import Image

from randori.base.types import Array

MAX_STEPS = 2000
_MAX_PICTURES, _MAX_TEXTS = 250, 12
_LARGEST_SIDE, _MAX_BYTES = 420, 250_000
_MAX_LINES, _LONGEST_LINE = 24, 80
_LONGEST_SECONDS, _SHORTEST_FRAME, _LAST_FRAME = 20, 20, 1000  # The frames' are in milliseconds.


class EpisodeVideo(NamedTuple):
    """It has either a `source`, which is a data URL, or `texts`: some steps, with their lines."""

    steps: int
    source: str = ""
    texts: tuple[tuple[int, list[str]], ...] = ()


def in_pictures(pauses: Iterable[int], draw: Callable[[], Array], rate: float) -> EpisodeVideo:
    """Film an episode that is meant to be seen at `rate` steps a second. A long one is sped up."""
    images, stride, steps = list[Image.Image](), 1, 0
    for steps in pauses:
        if steps % stride == 0:
            image = Image.fromarray(draw())
            image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
            images.append(image.resize(images[0].size) if images else image)
        if len(images) > _MAX_PICTURES:
            images, stride = images[::2], 2 * stride
    seconds = min((steps + 1) / rate, _LONGEST_SECONDS)
    content = _encoded(images, seconds, lossless=True)  # Best for flat colours, and for no others.
    while len(content) > _MAX_BYTES:
        content = _encoded(images, seconds, lossless=False)
        images = images[:: -(len(content) // _MAX_BYTES + 1)][::-1]
    return EpisodeVideo(steps, f"data:image/webp;base64,{base64.b64encode(content).decode()}")


def in_text(pauses: Iterable[int], draw: Callable[[], str | None]) -> EpisodeVideo:
    """Some positions of an episode, the last among them."""
    seen = [(step, (draw() or "")[: _MAX_LINES * _LONGEST_LINE * 4]) for step in pauses]
    last = len(seen) - 1
    chosen = sorted({round(last * n / (_MAX_TEXTS - 1)) for n in range(_MAX_TEXTS)})
    texts = [(step, _lines(text)) for step, text in map(seen.__getitem__, chosen)]
    return EpisodeVideo(seen[-1][0], texts=tuple(texts))


def _encoded(images: list[Image.Image], seconds: float, lossless: bool) -> bytes:
    each = max(round(1000 * seconds / len(images)), _SHORTEST_FRAME)
    durations = [*[each] * (len(images) - 1), max(each, _LAST_FRAME)]
    manner = {"lossless": lossless, "quality": 20 if lossless else 70, "method": 1}
    file = io.BytesIO()
    images[0].save(
        file, "WEBP", save_all=True, append_images=images[1:], duration=durations, **manner
    )
    return file.getvalue()


def _lines(text: str) -> list[str]:
    bare = re.sub(r"\x1b\[[0-9;]*m", "", text).expandtabs().strip("\n")  # No terminal's colours.
    return [line[:_LONGEST_LINE] for line in bare.splitlines()[:_MAX_LINES]]
