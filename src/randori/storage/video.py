"""Video files: a GIF or an MP4, written from frames."""

import importlib.util
import itertools
import logging
import math
import os
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from randori.base.errors import UsageError
from randori.base.paths import user_path
from randori.base.types import Array
from randori.storage.outputs import Output

MAX_FRAMES = 20_000
_MAX_GIF_PIXELS = 500_000_000  # A GIF is held in memory until it is whole, at a byte a pixel.
_COMMENT = "Filmed by Randori"  # By which a later command knows that it may replace the file.
_MAX_GIF_FPS = 50  # Frames a second. Browsers play any faster GIF at 10.

log = logging.getLogger(__name__)


class Video:
    """A file that is checked now, and replaced only once all its frames are written."""

    def __init__(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        file = user_path(path)
        self._suffix = file.suffix.lower()
        if self._suffix not in (".gif", ".mp4") or file.is_dir():
            raise UsageError(f"A video must be a file that ends in .gif or .mp4, not {file}.")
        if self._suffix == ".mp4" and importlib.util.find_spec("av") is None:
            raise UsageError("MP4 needs PyAV. Run: pip install av. A .gif needs nothing more.")
        self._output = Output(
            file, overwrite, _is_own_gif if self._suffix == ".gif" else _is_own_mp4
        )

    def write(self, frames: Iterator[Array], rate: float) -> None:
        """Write uint8 `frames` [height, width, 3], to be played at `rate` a second."""
        with self._output.drafted() as draft:
            first = next(frames)
            max_frames = MAX_FRAMES
            if self._suffix == ".gif":
                max_frames = max(min(max_frames, _MAX_GIF_PIXELS // first[..., 0].size), 1)
            kept = itertools.chain([first], itertools.islice(frames, max_frames - 1))
            size = first.shape[1::-1]
            images = (Image.fromarray(frame).resize(size) for frame in kept)
            write = _write_gif if self._suffix == ".gif" else _write_mp4
            write(draft, images, rate, self._output)
            if next(frames, None) is not None:
                log.warning("The video stops at its limit of %s frames.", f"{max_frames:,}")


def _is_own_gif(path: Path) -> bool:
    with Image.open(path, formats=["GIF"]) as image:
        return image.info.get("comment") == _COMMENT.encode()


def _is_own_mp4(path: Path) -> bool:
    import av

    with path.open("rb") as file, av.open(file, "r", "mp4") as container:
        return container.metadata.get("comment") == _COMMENT


def _write_gif(path: Path, images: Iterator[Image.Image], rate: float, output: Output) -> None:
    stride = math.ceil(rate / _MAX_GIF_FPS)
    shown = itertools.islice(images, 0, None, stride)
    first, *rest = (each.quantize(method=Image.Quantize.FASTOCTREE) for each in shown)
    with output.writing():
        milliseconds = min(round(100 * stride / rate) * 10, 60_000)
        first.info["comment"] = _COMMENT
        first.save(path, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)


def _write_mp4(path: Path, images: Iterator[Image.Image], rate: float, output: Output) -> None:
    import av

    with (
        output.writing(),
        path.open("wb") as file,
        av.open(file, "w", "mp4") as container,
    ):
        container.metadata["comment"] = _COMMENT
        stream = container.add_stream("h264", Fraction(rate).limit_denominator(1000))
        for number, image in enumerate(images):
            # The colour format that every player reads needs even sides.
            width, height = image.size
            even = np.pad(np.asarray(image), ((0, height % 2), (0, width % 2), (0, 0)), "edge")
            if number == 0:
                stream.height, stream.width = even.shape[:2]
                stream.pix_fmt = "yuv420p"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, "rgb24")))
        container.mux(stream.encode())
