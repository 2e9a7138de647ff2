"""The `options` of a reset, which show what the environment has looked at."""

from collections.abc import Callable, Mapping
from typing import Any


def _noting(method: Callable[..., Any], reads_all: bool) -> Any:
    def call(self: "ResetOptions", *arguments: Any) -> Any:
        self.unread = set() if reads_all else self.unread - set(arguments[:1])
        return method(self, *arguments)

    return call


class ResetOptions(dict[str, Any]):
    """A dict that notes which of its keys are still `unread`."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self.given, self.unread = set(options), set(options)

    __getitem__ = _noting(dict.__getitem__, reads_all=False)
    get = _noting(dict.get, reads_all=False)
    pop = _noting(dict.pop, reads_all=False)
    setdefault = _noting(dict.setdefault, reads_all=False)
    __iter__ = _noting(dict.__iter__, reads_all=True)
    copy = _noting(dict.copy, reads_all=True)
    items = _noting(dict.items, reads_all=True)
    keys = _noting(dict.keys, reads_all=True)
    values = _noting(dict.values, reads_all=True)
