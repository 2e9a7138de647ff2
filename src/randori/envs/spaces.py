"""The supported Gymnasium spaces: their leaves, comparisons and serialisation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from randori.base.errors import BrokenEnvError, brief
from randori.base.types import Array, State

Key: TypeAlias = str | int

_MAX_ENTRIES = 1_000_000
_MAX_PIXELS = 2**24
_MAX_LEAVES = 1000
MAX_DEPTH = 32
_MIN_SIDE = 8  # Of an image. Anything smaller gains nothing from convolutions.
_LEAF_TYPES = Box, Discrete, MultiDiscrete, MultiBinary


@dataclass(frozen=True)
class Leaf:
    """A Box, Discrete, MultiDiscrete or MultiBinary, and the keys that lead to it."""

    path: tuple[Key, ...]
    space: Space[Any]
    shape: tuple[int, ...]
    counts: Array | None  # [...] how many values each entry can take, or None for a Box
    starts: Array  # [...] each entry's first value
    image: tuple[int, int, int] | None  # The channels, height and width, if it is an image.
    channels_last: bool

    @classmethod
    def of(cls, space: Space[Any], path: tuple[Key, ...] = ()) -> "Leaf":
        """The leaf for `space`."""
        shape = tuple(map(int, space.shape or ()))
        counts: Any = None
        if not isinstance(space, Box):
            nvec = 2 if isinstance(space, MultiBinary) else getattr(space, "nvec", None)
            counts = np.full(shape, space.n if nvec is None else nvec, np.int64)  # type: ignore[attr-defined]
        starts = np.broadcast_to(np.asarray(getattr(space, "start", 0), np.int64), shape)
        last = _channels_last(shape)
        return cls(path, space, shape, counts, starts, _image_shape(space, shape, last), last)

    @property
    def size(self) -> int:
        """The number of entries in one value."""
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """The size of a flattened value, with discrete entries one-hot."""
        return self.size if self.counts is None else int(self.counts.sum(dtype=float))

    @property
    def place(self) -> str:
        """The path as Python would write it, such as ['arm'][0]."""
        return "".join(f"[{key!r}]" for key in self.path)

    def planes(self, images: Array) -> Array:
        """`images` [row, ...] as [row, channel, height, width], without a copy where possible."""
        assert self.image is not None
        moved = np.moveaxis(images, -1, -3) if self.channels_last else images
        return moved.reshape(len(images), *self.image)


def _image_shape(
    space: Space[Any], shape: tuple[int, ...], channels_last: bool
) -> tuple[int, int, int] | None:
    if not isinstance(space, Box) or space.dtype != np.uint8 or not 2 <= len(shape) <= 5:
        return None
    height, width = shape[-3:-1] if channels_last else shape[-2:]
    if min(height, width) < _MIN_SIDE:
        return None
    return int(np.prod(shape)) // (height * width), height, width


def _channels_last(shape: tuple[int, ...]) -> bool:
    """Whether an image of this shape is [height, width, channel].

    Of the last three axes, two equal neighbours are the height and width. Otherwise the shorter
    end is the channels. Earlier axes are more channels.
    """
    if len(shape) < 3:
        return False
    first, middle, last = shape[-3:]
    return middle != last and (first == middle or last < first)


def children(space: Any) -> list[tuple[Key, Space[Any]]] | None:
    """The keys and parts of a Tuple or Dict. A Dict's are sorted, whatever its own order."""
    if isinstance(space, Dict):
        return sorted(space.spaces.items(), key=lambda item: str(item[0]))
    return list(enumerate(space.spaces)) if isinstance(space, Tuple) else None


def readable(space: Space[Any]) -> Space[Any]:
    """`space` with an empty Tuple in place of each part that no network can read, such as Text.

    The other parts keep their keys, so they can still be picked from the raw observation.
    """

    def pruned(part: Any, depth: int) -> Any:
        if (parts := children(part)) is None:
            is_unreadable = depth and isinstance(part, Space) and not isinstance(part, _LEAF_TYPES)
            return Tuple(()) if is_unreadable else part
        if depth == MAX_DEPTH:
            return part
        built = {key: pruned(inner, depth + 1) for key, inner in parts}
        if all(built[key] is inner for key, inner in parts):
            return part
        if isinstance(part, Dict):
            return Dict([(key, built[key]) for key in part.spaces])
        return Tuple(built.values())

    kept: Space[Any] = pruned(space, 0)
    return kept if kept is space or leaves(kept) else space  # With nothing left, it is refused.


def is_left_out(part: Space[Any]) -> bool:
    """Whether `part` is the placeholder that `readable` leaves for an unsupported part."""
    return isinstance(part, Tuple) and not part.spaces


def left_out(space: Space[Any]) -> list[str]:
    """The paths in `space` that `readable` has emptied, such as ['mission']."""
    if is_left_out(space):
        return [""]
    return [f"[{key!r}]{rest}" for key, part in children(space) or [] for rest in left_out(part)]


def leaves(space: Space[Any], role: str = "given") -> list[Leaf]:
    """The leaves in order. It is an error if the space is unsupported, or too large for `role`."""
    found = list(_walk(space, (), role))
    pixels = sum(leaf.size for leaf in found if leaf.image and role == "observation")
    entries = sum(leaf.width for leaf in found)
    if role == "given":
        return found
    for count, what, min_count, max_count in [
        (len(found), "parts", 1, _MAX_LEAVES),
        (pixels, "bytes of images", 0, _MAX_PIXELS),
        (entries - pixels, "entries", 0 if pixels else 1, _MAX_ENTRIES),
    ]:
        if not min_count <= count <= max_count:
            raise BrokenEnvError(
                f"The {role} space has {count:,} {what}; it may have 1 to {max_count:,}."
            )
    return found


def _walk(space: Any, path: tuple[Key, ...], role: str) -> Iterator[Leaf]:
    where = f" at {''.join(f'[{key!r}]' for key in path)}" if path else ""
    if (parts := children(space)) is not None:
        if len(path) == MAX_DEPTH:
            raise BrokenEnvError(f"The {role} space is nested more than {MAX_DEPTH} deep.")
        names = {str(key) for key, _ in parts if isinstance(key, str | int) and key != ""}
        if len(names) < len(parts):
            raise BrokenEnvError(
                f"The {role} space's keys{where} must be distinct names or numbers."
            )
        for key, part in parts:
            yield from _walk(part, (*path, key), role)
    elif isinstance(space, _LEAF_TYPES):
        yield Leaf.of(space, path)
    elif any(kind.__module__.startswith("gym.spaces") for kind in type(space).__mro__):
        raise BrokenEnvError(
            f"The {role} space{where} is a {type(space).__name__} of the old `gym` package. Import "
            "it from `gymnasium.spaces` instead. To use a whole old environment, wrap it with "
            "Shimmy."
        )
    else:
        raise BrokenEnvError(
            f"The {role} space{where} is a {type(space).__name__}, {brief(space)}, which is not "
            "supported. Use Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, or a Tuple or "
            "Dict of them."
        )


def assemble(space: Space[Any], values: Iterator[Any]) -> Any:
    """Tuples and dicts nested as `space` is, around one of `values` for each leaf."""
    if (parts := children(space)) is None:
        return next(values)
    built = {key: assemble(part, values) for key, part in parts}
    if isinstance(space, Dict):
        return {key: built[key] for key in space.spaces}
    return tuple(built.values())


def with_leaves(space: Space[Any], new: Iterator[Space[Any]]) -> Space[Any]:
    """`space` with each leaf replaced by the next of `new`."""
    if (parts := children(space)) is None:
        return next(new)
    built = {key: with_leaves(part, new) for key, part in parts}
    return Dict(built) if isinstance(space, Dict) else Tuple(built.values())  # type: ignore[arg-type]


def same_structure(one: Space[Any], other: Space[Any]) -> bool:
    """Whether the two differ at most in dtypes and in a Box's bounds."""
    return _spaces_match(one, other, bounds=False)


def same_values(one: Space[Any], other: Space[Any]) -> bool:
    """Whether the two hold the same values, but for rounding."""
    return _spaces_match(one, other, bounds=True)


def _spaces_match(one: Space[Any], other: Space[Any], bounds: bool) -> bool:
    def leaves_match(a: Leaf, b: Leaf) -> bool:
        if (a.path, a.shape, a.image) != (b.path, b.shape, b.image):
            return False
        if isinstance(a.space, Box) and isinstance(b.space, Box):
            same_kind = (a.space.low.dtype.kind == "f") == (b.space.low.dtype.kind == "f")
            limits = [[each.low, each.high] for each in (a.space, b.space)]
            return not bounds or (same_kind and np.allclose(limits[0], limits[1], atol=0))
        if a.counts is None or b.counts is None:
            return False
        return np.array_equal([a.counts, a.starts], [b.counts, b.starts])

    first, second = leaves(readable(one)), leaves(readable(other))
    return len(first) == len(second) and all(map(leaves_match, first, second))


def show(space: Space[Any]) -> str:
    """A short name for `space`, for messages."""
    if isinstance(space, Box) and space.low.size:
        kind = "" if space.low.dtype.kind == "f" else f", {space.dtype}"
        return f"Box({space.low.min():g} to {space.high.max():g}, shape {space.shape}{kind})"
    if is_left_out(space):
        return "left out"
    if (parts := children(space)) is None:
        return " ".join(str(space).split())
    named = isinstance(space, Dict)
    texts = [f"{key!r}: {show(part)}" if named else show(part) for key, part in parts[:12]]
    if len(parts) > 12:
        texts.append("...")
    return f"{type(space).__name__}({', '.join(texts)})"


def describe(space: Space[Any]) -> State:
    """`space` as plain data."""
    if (parts := children(space)) is not None:
        kind = "dict" if isinstance(space, Dict) else "tuple"
        return {"kind": kind, "parts": [[key, describe(part)] for key, part in parts]}
    if isinstance(space, Discrete):
        return {"kind": "discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, MultiDiscrete):
        return {"kind": "multi-discrete", "n": space.nvec, "start": space.start}
    if isinstance(space, MultiBinary):
        return {"kind": "multi-binary", "shape": list(map(int, space.shape))}
    assert isinstance(space, Box)
    return {"kind": "box", "low": space.low, "high": space.high}


def rebuild(description: State) -> Space[Any]:
    """The space that `describe` was given."""
    match description["kind"]:
        case "dict":
            return Dict({key: rebuild(part) for key, part in description["parts"]})
        case "tuple":
            return Tuple(rebuild(part) for _, part in description["parts"])
        case "discrete":
            return Discrete(description["n"], start=description["start"])
        case "multi-discrete":
            counts = description["n"]
            return MultiDiscrete(counts, counts.dtype, start=description["start"])
        case "multi-binary":
            shape = description["shape"]
            return MultiBinary(shape[0] if len(shape) == 1 else shape)
    low, high = description["low"], description["high"]
    return Box(low, high, low.shape, low.dtype)
