"""This process's record of which environments allow one copy at a time, and of open copies.

`environments.opened` is the one place that acts on it.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from randori.base import user_code
from randori.base.errors import RandoriError, describe
from randori.registry import env_ids
from randori.registry.interference import Verdict


class Limit(NamedTuple):
    """The reason why only one copy may be open at a time."""

    cause: str
    advice: str
    is_per_process: bool  # Whether a copy in another process is likely to be independent.

    @property
    def reason(self) -> str:
        """The message for the user."""
        return f"{self.cause} One copy is used at a time. {self.advice}"


SHARED_STATE = Limit(
    "Copies of this environment disturb each other: they share one simulator or other state.",
    "For more, give each its own state (in pybullet, a BulletClient), or use --workers.",
    is_per_process=True,
)

UNREPEATABLE_WARNING = (
    "Could not tell whether copies of this environment disturb each other, since the same seed and "
    "actions give different episodes. If they share a simulator or other state, training will be "
    "wrong: use `--set envs=1`. To have it tested, draw only from the seed that reset() is given."
)


@dataclass
class Findings:
    """The results of opening one environment with one set of arguments."""

    source: object  # Kept alive, since its id may be in the key.
    limit: Limit | None = None
    verdict: Verdict | None = None  # None until it has been probed.

    @property
    def is_in_doubt(self) -> bool:
        """Whether the probe could not tell that copies are independent."""
        return self.verdict in (Verdict.UNFINISHED, Verdict.UNREPEATABLE)


_findings: dict[tuple[Hashable, str], Findings] = {}
_open_copies: list[tuple[Hashable, Callable[[], None]]] = []


class OneCopyError(RandoriError):
    """The error raised when opening several copies shows that there is a `limit`."""

    def __init__(self, limit: Limit) -> None:
        super().__init__(limit.cause)
        self.limit = limit

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.limit,)


def build_failure_limit(error: Exception) -> Limit:
    """The limit of an environment that raised `error` as a further copy was built."""
    cause = f"A further copy of this environment could not be built ({describe(error)})."
    return Limit(cause, "With `--set envs=1`, no second copy is tried.", is_per_process=False)


def findings(env: Any, arguments: Mapping[str, Any]) -> Findings:
    """This process's one record about `env` with these `arguments`, for the caller to fill in."""
    return _findings.setdefault((_identity(env), repr(arguments)), Findings(_source(env)))


@contextlib.contextmanager
def registered_as_open(env: Any, close: Callable[[], None]) -> Iterator[None]:
    """Register open copies of `env`, with the function by which another user can `close` them."""
    entry = _identity(env), close
    _open_copies.append(entry)
    try:
        yield
    finally:
        _open_copies.remove(entry)


def close_open_copies(env: Any) -> bool:
    """Close the registered copies of `env`, and return whether there were any."""
    identity = _identity(env)
    closers = [close for other, close in _open_copies if other == identity]
    for close in closers:
        close()
    return bool(closers)


def _source(env: Any) -> Any:
    """A class is the same environment whether it is given or named."""
    if isinstance(env, str) and env_ids.is_object(env):
        return user_code.find(env)
    return env


def _identity(env: Any) -> Hashable:
    source = _source(env)
    return source if isinstance(source, str) else id(source)
