"""Plain data: what a run's files can hold."""

import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

from randori.base import config_objects
from randori.base.errors import UsageError, brief

_MAX_DEPTH, _MAX_VALUES = 16, 100_000


def plain(value: Any, what: str, exact: bool = True) -> Any:
    """A copy of `value` as JSON data: arrays and tuples become lists.

    What would not come back as it was is refused if `exact`. Otherwise a number that is not finite
    becomes None, and a key that is a number becomes text.
    """
    left = _MAX_VALUES

    def convert(node: Any, depth: int) -> Any:
        nonlocal left
        left -= 1
        if left < 0 or depth > _MAX_DEPTH:
            raise UsageError(
                f"{what} may hold up to {_MAX_VALUES:,} values, nested up to {_MAX_DEPTH} deep."
            )
        node = node.tolist() if hasattr(node, "tolist") and not isinstance(node, type) else node
        if exact and (fields := config_objects.is_config(node) and config_objects.as_stored(node)):
            node = {name: each for name, each in fields.items() if name != config_objects.CLASS_KEY}
        if isinstance(node, Mapping) and not exact:
            node = {str(k) if isinstance(k, numbers.Real) else k: v for k, v in node.items()}
        if isinstance(node, Mapping) and all(_is_name(key) for key in node):
            return {key: convert(each, depth + 1) for key, each in node.items()}
        if isinstance(node, list | tuple):
            return [convert(each, depth + 1) for each in node]
        if isinstance(node, float) and not math.isfinite(node):
            if not exact:
                return None
        elif node is None or isinstance(node, str | int | float):
            return node
        raise UsageError(
            f"{what} must be plain data (finite numbers, text, lists, and dicts with names as "
            f"keys), so that the run can keep it. {brief(node)} is not."
        )

    return convert(value, 0)


def is_plain(value: Any) -> bool:
    """Whether `value` holds only data, and no other object."""
    try:
        plain(value, "It", exact=False)
    except UsageError:
        return False
    return True


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value in nested dicts, with its keys joined by `/`. A histogram is one value."""
    for name, value in tree.items():
        if isinstance(value, dict) and not isinstance(value.get("counts"), list):
            yield from leaves(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def _is_name(key: object) -> bool:
    return isinstance(key, str) and not key.startswith("$")  # The files keep that for their marks.
