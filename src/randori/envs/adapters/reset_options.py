"""The `options` of a reset, which show whether the environment has looked at them."""

from collections.abc import Callable
from typing import Any


def _noting(method: Callable[..., Any]) -> Any:
    def call(self: "ResetOptions", *arguments: Any) -> Any:
        self.was_read = True
        return method(self, *arguments)

    return call


class ResetOptions(dict[str, Any]):
    """A dict that notes any reading of it."""

    was_read = False

    __getitem__ = _noting(dict.__getitem__)
    __iter__ = _noting(dict.__iter__)
    copy = _noting(dict.copy)
    get = _noting(dict.get)
    items = _noting(dict.items)
    keys = _noting(dict.keys)
    pop = _noting(dict.pop)
    setdefault = _noting(dict.setdefault)
    values = _noting(dict.values)
