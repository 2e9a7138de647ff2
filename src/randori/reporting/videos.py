"""A video of one episode, small enough to embed in a page: animated WebP, or else text."""

import base64
import io
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from PIL import Image

from randori.base.types import Array

MAX_STEPS = 2000
_MAX_IMAGES, _MAX_TEXTS = 250, 12
_MAX_SIDE, _MAX_BYTES = 420, 250_000
_MAX_LINES, _MAX_LINE_LENGTH = 24, 80
_MAX_SECONDS = 20
_MIN_FRAME_MS, _LAST_FRAME_MS = 20, 1000


class EpisodeVideo(NamedTuple):
    """A video, with either a `source` (a data URL) or `texts` (some steps and their lines)."""

    steps: int
    source: str = ""
    texts: tuple[tuple[int, list[str]], ...] = ()


def image_video(
    step_numbers: Iterable[int], render: Callable[[], Array], fps: float
) -> EpisodeVideo:
    """The video of an episode that plays at `fps` steps a second. A long one is sped up."""
    images: list[Image.Image] = []
    stride = 1
    steps = 0
    for steps in step_numbers:
        if steps % stride == 0:
            image = Image.fromarray(render())
            image.thumbnail((_MAX_SIDE, _MAX_SIDE))
            images.append(image.resize(images[0].size) if images else image)
        if len(images) > _MAX_IMAGES:
            images = images[::2]
            stride *= 2
    seconds = min((steps + 1) / fps, _MAX_SECONDS)
    content = _encoded(images, seconds, lossless=True)  # Best for flat colours, and for no others.
    while len(content) > _MAX_BYTES:
        content = _encoded(images, seconds, lossless=False)
        # Thin from the end, so that the last image stays.
        images = images[:: -(len(content) // _MAX_BYTES + 1)][::-1]
    return EpisodeVideo(steps, f"data:image/webp;base64,{base64.b64encode(content).decode()}")


def text_video(step_numbers: Iterable[int], render: Callable[[], str | None]) -> EpisodeVideo:
    """The text renderings of a few steps of an episode, the last among them."""
    rendered = [
        (step, (render() or "")[: _MAX_LINES * _MAX_LINE_LENGTH * 4]) for step in step_numbers
    ]
    last = len(rendered) - 1
    chosen = sorted({round(last * n / (_MAX_TEXTS - 1)) for n in range(_MAX_TEXTS)})
    texts = [(step, _lines(text)) for step, text in map(rendered.__getitem__, chosen)]
    return EpisodeVideo(rendered[-1][0], texts=tuple(texts))


def _encoded(images: list[Image.Image], seconds: float, lossless: bool) -> bytes:
    frame_ms = max(round(1000 * seconds / len(images)), _MIN_FRAME_MS)
    durations = [*[frame_ms] * (len(images) - 1), max(frame_ms, _LAST_FRAME_MS)]
    options = {"lossless": lossless, "quality": 20 if lossless else 70, "method": 1}
    file = io.BytesIO()
    images[0].save(
        file, "WEBP", save_all=True, append_images=images[1:], duration=durations, **options
    )
    return file.getvalue()


def _lines(text: str) -> list[str]:
    plain = re.sub(r"\x1b\[[0-9;]*m", "", text).expandtabs().strip("\n")  # No terminal's colours.
    return [line[:_MAX_LINE_LENGTH] for line in plain.splitlines()[:_MAX_LINES]]
