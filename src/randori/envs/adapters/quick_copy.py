"""A deep copy of a user's game, several times quicker than `copy.deepcopy`.

A search makes one for each simulation. Lists, dicts, arrays and plain objects are copied here, and
anything else by `copy.deepcopy`. A table that never changes, such as each cell's neighbours, can be
made read-only, and is then shared among the copies.
"""

import copy
import enum
import functools
import types
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import numpy as np

from randori.envs.adapters.search_generator import SearchGenerator

_Memo: TypeAlias = dict[int, Any]  # As `copy.deepcopy` has it: each copy, by its original's id.


class ReadOnlyError(BaseException):
    """A write to a shared table. It is no `Exception`, so that the game's own code passes it on."""


def _refuse(*arguments: Any, **named: Any) -> NoReturn:
    raise ReadOnlyError


class _ReadOnlyList(list[Any]):
    __slots__ = ()
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse
    __delitem__ = __iadd__ = __imul__ = __setitem__ = _refuse

    def __reduce__(self) -> Any:
        return list, (list(self),)


class _ReadOnlyDict(dict[Any, Any]):
    __slots__ = ()
    clear = pop = popitem = setdefault = update = _refuse
    __delitem__ = __ior__ = __setitem__ = _refuse

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


_IMMUTABLE = frozenset(
    {bool, bytes, complex, float, int, range, str, type(None), SearchGenerator}
    | set(np.sctypeDict.values()) - {np.void, np.object_}
)
_ALSO_IMMUTABLE = enum.Enum, type, types.FunctionType, types.ModuleType, np.dtype
_SHARED = _IMMUTABLE | {_ReadOnlyList, _ReadOnlyDict}


def read_only(table: Any) -> Any:
    """A copy of `table` that refuses every write. Raises `TypeError` if it cannot be made so."""
    kind = type(table)
    if kind in _IMMUTABLE:
        return table
    if kind is list:
        return _ReadOnlyList(map(read_only, table))
    if kind is tuple:
        return tuple(map(read_only, table))
    if kind is dict:
        return _ReadOnlyDict({key: read_only(value) for key, value in table.items()})
    if kind is np.ndarray and not table.dtype.hasobject:
        frozen = table.copy("K")
        frozen.flags.writeable = False
        return frozen
    raise TypeError


def quick_copy(value: Any, memo: _Memo) -> Any:
    """A deep copy of `value`, which shares only what cannot change."""
    kind: Any = type(value)
    if kind in _SHARED:
        return value
    if (known := memo.get(id(value))) is not None:
        return known
    return copier_for(kind)(value, memo)


@functools.cache
def copier_for(kind: type) -> Callable[[Any, _Memo], Any]:
    """The function that copies a value of this `kind`, given a memo."""
    if issubclass(kind, _ALSO_IMMUTABLE):
        return lambda value, memo: value
    containers = {list: _list, tuple: _tuple, dict: _dict, set: _set, np.ndarray: _array}
    return containers.get(kind, _plain_object if _is_plain(kind) else copy.deepcopy)  # type: ignore[return-value]


def _is_plain(kind: type) -> bool:
    """Whether an instance's `__dict__` is all that there is to it."""
    hooks = "__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__deepcopy__"
    is_usual = all(getattr(kind, hook, None) is getattr(object, hook, None) for hook in hooks)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return is_usual and not has_slots and kind.__dictoffset__ != 0


def _plain_object(value: Any, memo: _Memo) -> Any:
    made = memo[id(value)] = object.__new__(type(value))
    attributes = value.__dict__.copy()
    for name, each in attributes.items():
        kind: Any = type(each)
        if kind not in _SHARED:  # `quick_copy`, written out to save a call.
            known = memo.get(id(each))
            attributes[name] = copier_for(kind)(each, memo) if known is None else known
    object.__setattr__(made, "__dict__", attributes)
    return made


def _list(value: list[Any], memo: _Memo) -> list[Any]:
    made = memo[id(value)] = value.copy()
    if not _SHARED.issuperset(map(type, value)):
        made[:] = [quick_copy(each, memo) for each in value]
    return made


def _tuple(value: tuple[Any, ...], memo: _Memo) -> tuple[Any, ...]:
    if _SHARED.issuperset(map(type, value)):
        return value
    return tuple([quick_copy(each, memo) for each in value])


def _dict(value: dict[Any, Any], memo: _Memo) -> dict[Any, Any]:
    made = memo[id(value)] = value.copy()
    if not (_SHARED.issuperset(map(type, value)) and _SHARED.issuperset(map(type, value.values()))):
        made.clear()
        made.update({quick_copy(key, memo): quick_copy(each, memo) for key, each in value.items()})
    return made


def _set(value: set[Any], memo: _Memo) -> set[Any]:
    is_flat = _SHARED.issuperset(map(type, value))
    made = value.copy() if is_flat else {quick_copy(each, memo) for each in value}
    memo[id(value)] = made
    return made


def _array(value: Any, memo: _Memo) -> Any:
    if value.dtype.hasobject:
        return copy.deepcopy(value, memo)
    if value.base is None and not value.flags.writeable:
        return value
    made = memo[id(value)] = value.copy("K")
    return made
