"""A minimal drawing surface, for rendering the built-in environments."""

from typing import TypeAlias

import numpy as np

from randori.base.types import Array

Point: TypeAlias = tuple[float, float]

INK, FAINT, BLUE, RED, GREEN = "#222831", "#d5d9df", "#2f6fb3", "#d1495b", "#2a9d6f"


class Canvas:
    """An image of the plane from `low` to `high`, with y upwards, at `scale` pixels to a unit."""

    def __init__(self, low: Point, high: Point, scale: float) -> None:
        from PIL import Image, ImageDraw  # Imported late, since training does not need it.

        self._left, self._top = low[0], high[1]
        self._scale = scale
        size = round((high[0] - low[0]) * scale), round((high[1] - low[1]) * scale)
        self._image = Image.new("RGB", size, "white")
        self._draw = ImageDraw.Draw(self._image)

    def line(self, start: Point, end: Point, width: float, colour: str) -> None:
        """Draw a bar with square ends."""
        pixels = max(round(width * self._scale), 1)
        self._draw.line([self._pixel(start), self._pixel(end)], colour, pixels)

    def disc(self, centre: Point, radius: float, colour: str) -> None:
        """Draw a filled circle."""
        self._draw.circle(self._pixel(centre), radius * self._scale, colour)

    def picture(self) -> Array:
        """The uint8 pixels [height, width, 3]."""
        return np.array(self._image)

    def _pixel(self, point: Point) -> Point:
        return (point[0] - self._left) * self._scale, (self._top - point[1]) * self._scale
