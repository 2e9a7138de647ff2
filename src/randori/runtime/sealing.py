"""Pickles a queue's items, so that its process need not import what they are made of."""

import io
import pickle
from collections.abc import Iterable
from typing import Any

import cloudpickle

from randori.runtime import cluster

_PLAIN = frozenset({int, float, bool, str, type(None)})


def seal(items: Iterable[Any]) -> list[Any]:
    """`items` as a queue holds them."""
    items = list(items)
    sealer = None if _PLAIN.issuperset(map(type, items)) else _Sealer()
    return items if sealer is None else [sealer.seal(item) for item in items]


def unseal(sealed: Any) -> Any:
    """One of the items that `seal` was given."""
    if type(sealed) is not list:
        return pickle.loads(sealed) if type(sealed) is bytes else sealed
    data, *handles = sealed
    reader = _Reader(io.BytesIO(data))
    reader.handles = handles
    return reader.load()


def _handle(number: int) -> Any:
    """Stands in a pickle for one of the handles that travel beside it."""
    raise pickle.UnpicklingError("The item's handles are missing.")


class _Sealer(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves Ray's references and actor handles out, since Ray must see them to keep them alive."""

    def __init__(self) -> None:
        ray = cluster.library()
        self._kinds = ray.ObjectRef, ray.actor.ActorHandle
        self._file = io.BytesIO()
        super().__init__(self._file)

    def seal(self, item: Any) -> bytes | list[Any]:
        """The pickle of `item`, in a list with its handles if it has any."""
        self._handles: list[Any] = []
        self._file.seek(0)
        self._file.truncate()
        self.clear_memo()
        self.dump(item)
        data = self._file.getvalue()
        return [data, *self._handles] if self._handles else data

    def reducer_override(self, thing: Any) -> Any:
        if not isinstance(thing, self._kinds):
            return super().reducer_override(thing)
        self._handles.append(thing)
        return _handle, (len(self._handles) - 1,)


class _Reader(pickle.Unpickler):
    handles: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _handle.__name__):
            return self.handles.__getitem__
        return super().find_class(module, name)
