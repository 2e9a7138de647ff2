"""Kernels that grey, resize and rearrange uint8 images."""

import functools

import numpy as np

from randori.base.kernels import fast_kernel, lean_kernel
from randori.base.types import Array

LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601


@functools.cache
def overlaps(new: int, old: int) -> Array:
    """The share of each new pixel that each old one covers, along one side [new, old]."""
    edges = np.linspace(0, old, new + 1)[:, None]
    cells = np.arange(old)
    covered = np.minimum(edges[1:], cells + 1) - np.maximum(edges[:-1], cells)
    return np.asarray(covered.clip(0) * new / old, np.float32)


def resized(planes: Array, shape: tuple[int, int, int]) -> Array:
    """Images [row, channel, height, width] resized to `shape` by averaging over areas.

    If `shape` has fewer channels, each three become one of grey.
    """
    rows, channels, height, width = planes.shape
    lines = np.ascontiguousarray(planes.transpose(0, 2, 3, 1)).reshape(
        rows, height, width * channels
    )
    result = np.empty((rows, *shape), np.uint8)
    _resize(lines, *_terms(shape[1], height), *_terms(shape[2], width), channels, result)
    return result


def channels_last(planes: Array) -> Array:
    """Images [row, channel, height, width] as a contiguous [row, height, width, channel]."""
    moved = planes.transpose(0, 2, 3, 1)
    if planes.shape[1] != 4 or not planes.flags.c_contiguous:
        return np.ascontiguousarray(moved)
    # NumPy is very slow with so short a last axis. The usual stack of four frames has a kernel.
    result = np.empty(moved.shape, np.uint8)
    rows, pixels = len(planes), planes.shape[2] * planes.shape[3]
    _interleave_four(planes.reshape(rows, 4, pixels), result.reshape(rows, 4 * pixels))
    return result


@functools.cache
def _terms(new: int, old: int) -> tuple[Array, Array]:
    """The largest `overlaps` of each new pixel: their old pixels and weights, both [term, new]."""
    weights = overlaps(new, old).T
    pixels = np.argsort(-weights, axis=0, kind="stable")[: np.count_nonzero(weights, axis=0).max()]
    return pixels.astype(np.uint32, "C"), np.take_along_axis(weights, pixels, 0).copy()


@fast_kernel
def _resize(
    lines: Array,
    old_ys: Array,
    y_weights: Array,
    old_xs: Array,
    x_weights: Array,
    channels: int,
    result: Array,
) -> None:
    """Write `result` [row, channel, y, x] from `lines` [row, old y, old x * channel]."""
    rows, new_channels, height, width = result.shape
    blend = np.empty(lines.shape[2], np.float32)
    plane = np.empty(len(blend) // channels, np.float32)
    sums = np.empty(width, np.float32)
    red, green, blue = np.float32(LUMA[0]), np.float32(LUMA[1]), np.float32(LUMA[2])
    for row in range(rows):
        for y in range(height):
            # Blend the old lines that this one covers, all channels at once.
            blend[:] = 0
            for term in range(len(old_ys)):
                old_y, weight = old_ys[term, y], y_weights[term, y]
                for i in range(len(blend)):
                    blend[i] += weight * np.float32(lines[row, old_y, i])
            for channel in range(new_channels):
                # Take one channel of that line, or the grey of three.
                for x in range(len(plane)):
                    if new_channels == channels:
                        plane[x] = blend[np.uintp(x * channels + channel)]
                    else:
                        at = np.uint32(x * channels + 3 * channel)
                        plane[x] = red * blend[at] + green * blend[at + 1] + blue * blend[at + 2]
                # Blend along it.
                sums[:] = 0
                for term in range(len(old_xs)):
                    for x in range(width):
                        sums[x] += x_weights[term, x] * plane[old_xs[term, x]]
                for x in range(width):
                    result[row, channel, y, x] = np.int32(np.rint(sums[x]))


@lean_kernel
def _interleave_four(planes: Array, result: Array) -> None:
    """Write `result` [row, pixel * 4] from `planes` [row, 4, pixel]."""
    for row in range(len(planes)):
        for pixel in range(planes.shape[2]):
            for channel in range(4):
                result[row, 4 * pixel + channel] = planes[row, channel, pixel]
