"""Conversions and checks of the values that a user's environment returns.

Each function returns at once for the usual type. `as_array` also serves observations and masks,
whose shapes are checked against their spaces in `space_spec` and `masks`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from randori.base.errors import BrokenEnvError, brief
from randori.base.types import Array

MASK_KEY = "action_mask"
MAX_INFO_DEPTH = 4
_NUMBERS = (int, float, np.integer, np.floating, np.bool_)


def as_array(value: Any) -> Array:
    """`value` as an array, whose dtype is numeric only if all that it holds is numbers."""
    if type(value) is np.ndarray and value.dtype.kind != "O":
        return value
    if hasattr(value, "detach"):  # A PyTorch tensor, which may have a gradient or be on a GPU.
        value = value.detach().cpu()
    try:
        array = np.asarray(value)
        return np.asarray(array.tolist()) if array.dtype.kind == "O" else array
    except ValueError:  # Ragged.
        return np.array(None)
    except (RuntimeError, TypeError):  # Such tensors in a list, or a dtype that NumPy lacks.
        if isinstance(value, list | tuple):
            return as_array([as_array(each) for each in value])
        return np.asarray(value.tolist() if hasattr(value, "tolist") else None)


def as_bytes(observation: Any) -> bytes:
    """Bytes that are equal for just those observations whose numbers are."""
    if isinstance(observation, dict):
        return b"|".join(as_bytes(observation[key]) for key in sorted(observation, key=str))
    try:
        return bytes((np.asarray(observation, float) + 0.0).tobytes())
    except (TypeError, ValueError):  # Its parts have different shapes.
        return b"|".join(map(as_bytes, observation))


def as_reward(reward: Any) -> float:
    """One number, which may be alone in a list, array or tensor."""
    try:
        return float(reward if isinstance(reward, _NUMBERS) else as_array(reward).item())
    except (TypeError, ValueError, OverflowError):
        raise BrokenEnvError(f"A reward must be one number, not {brief(reward)}.") from None


def as_flag(flag: Any) -> bool:
    """A `terminated` or `truncated` flag. Plain `bool` would make `[False]` and "False" true."""
    if flag is False or flag is None:
        return False
    if isinstance(flag, _NUMBERS):
        return bool(flag)
    array = as_array(flag)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise BrokenEnvError(
            f"`terminated` and `truncated` must each be one bool, not {brief(flag)}."
        )
    return bool(array.item())


def per_copy(values: Any, copies: int, what: str) -> Array:
    """[copy] a vector environment's rewards or flags."""
    array = as_array(values)
    if array.size != copies or array.dtype.kind not in "biuf":
        raise BrokenEnvError(
            f"The vector environment must give one {what} for each of its {copies} copies, not "
            f"{brief(values)}."
        )
    return array.reshape(copies)


def as_info(info: Any) -> Mapping[Any, Any]:
    """`info` as a mapping. A pandas Series becomes one, and what has no items is empty."""
    if type(info) is dict or isinstance(info, Mapping):
        return info
    return dict(info.items()) if hasattr(info, "items") else {}


def numeric_fields(info: Any, prefix: str = "", depth: int = 1) -> dict[str, float]:
    """The single numbers in `info`. Nested names are joined with a slash."""
    fields: dict[str, float] = {}
    for name, value in as_info(info).items():
        if name == MASK_KEY:
            continue
        if isinstance(value, float) and not prefix and type(name) is str:  # As most are.
            fields[name] = float(value)
            continue
        if isinstance(value, np.ndarray) and value.size == 1:
            value = value.item()
        if isinstance(value, _NUMBERS):
            try:  # noqa: SIM105  (`suppress` would cost more than all the rest.)
                fields[f"{prefix}{name}"] = float(value)
            except OverflowError:  # A code, such as a board's, and no measurement.
                pass
        elif depth < MAX_INFO_DEPTH and isinstance(value, Mapping):
            fields.update(numeric_fields(value, f"{prefix}{name}/", depth + 1))
    return fields
