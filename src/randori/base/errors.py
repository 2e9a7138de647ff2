"""The errors that Randori raises on purpose. Each message names a cause and a fix.

Messages are written with flags, such as --env-arg. In Python they show the arguments' names.
"""

import contextlib
import difflib
import json
import numbers
import re
from collections.abc import Iterable, Iterator
from typing import Any

from randori.base import numerals
from randori.base.secrets import scrubbed

_SAME_NAME = (
    "address callback cluster data device env evaluator games init iterations max-steps metrics "
    "normaliser opponent out port seat seconds seed simulations spaces steps stop-return track "
    "updates video workers"
)
_ARGUMENTS = {f"--{name}": f"{name.replace('-', '_')}=" for name in _SAME_NAME.split()} | {
    "--algo": "algorithm=",
    "--config": "config=",
    "--env-arg": "env_args=",
    "--hidden-information": "perfect_information=False",
    "--js": "js=True",
    "--web": "web=True",
    "--overwrite": "overwrite=True",
    "--perfect-information": "perfect_information=True",
    "--set": "config=",
    "--strict": "strict=True",
    "--trust-code": "trust_code=True",
}
_FLAG_OR_QUOTATION = re.compile(
    r"""
    (?<![^\s(]) `? (?P<flag>--[a-z-]+)
    (?: [ ] (?P<quote>")? (?P<key>[\w.]+) = (?P<value>(?(quote)[^"]*|[^\s`]*[^\s`.,;])) (?(quote)")
      | [ ] (?P<word>\d+|none|[A-Z]+(?:\.py:NAME)?) )?
    `? (?=[.,;:?)]*(?:\s|$))
    | (?<!\w) (?P<mark>['"`]) (?:\\.|(?!(?P=mark))[^\\\n])* (?:(?P=mark)|\.\.\.)
    """,
    re.VERBOSE,
)
_showing_flags = False


def show_flags(shown: bool = True) -> None:
    """Keep flags in this process's messages: on the command line, or to pass them to a driver."""
    global _showing_flags
    _showing_flags = shown


def _as_argument(match: re.Match[str]) -> str:
    """A flag and its value as a Python argument. Quotations and other flags are unchanged."""
    argument = _ARGUMENTS.get(match["flag"])
    if argument is None:
        return match[0]
    if match["word"] == "none":
        return f"`{argument}'none'`"
    if match["key"] is None:
        return f"`{argument}{match['word'] or ''}`"
    value = match["value"]
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(value)
    return f"`{argument}{ {match['key']: value} }`"


class RandoriError(Exception):
    """A failure that its message explains in full. The command line exits with status 1."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(scrubbed(each) if isinstance(each, str) else each for each in args))

    def __str__(self) -> str:
        message = super().__str__()
        return message if _showing_flags else _FLAG_OR_QUOTATION.sub(_as_argument, message)


class UsageError(RandoriError, ValueError):
    """The caller's mistake. The command line exits with status 2."""


class BrokenEnvError(UsageError):
    """An environment breaks the rules of its interface."""


class DivergedError(RandoriError):
    """Learning produced numbers that are not finite."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"Training diverged: {what} is not finite. Resume with a lower `lr`, and check the "
            "scale of the observations and rewards."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return RandoriError, self.args  # Its message is already whole.


@contextlib.contextmanager
def error_context(name: str | None) -> Iterator[None]:
    """Begin the message of any `UsageError` with `name`."""
    try:
        yield
    except UsageError as error:
        raise (error if name is None else UsageError(f"{name}: {error}")) from None


@contextlib.contextmanager
def needs_extra(extra: str, task: str) -> Iterator[None]:
    """Turn a failed import into the advice to install an `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing_extra(extra, f"{task} needs `{error.name}`") from None


def missing_extra(extra: str, need: str) -> UsageError:
    """The error for a `need` that an extra would meet. Pip keeps the Randori that is installed."""
    return UsageError(f'{need}. Run: pip install "randori[{extra}]"')


def unknown(kind: str, name: object, known: Iterable[str], otherwise: str = "") -> UsageError:
    """The error for a name that is not among `known`, suggesting the nearest one."""
    by_folded = {option.casefold(): option for option in known}
    close = difflib.get_close_matches(str(name)[:200].casefold(), by_folded, n=1)
    if close:
        advice = f"Did you mean {by_folded[close[0]]!r}?"
    else:
        advice = otherwise or f"Choose from: {', '.join(by_folded.values()) or '(there are none)'}."
    return UsageError(f"Unknown {kind} {brief(name)}. {advice}")


def whole_number(name: str, value: Any, least: int = 1, most: int = 10**9) -> int:
    """An argument that must be a whole number within limits. 1e3 counts as one."""
    if numerals.is_ambiguous(value):
        raise UsageError(f"The point or comma in `{name}` is ambiguous. {numerals.ADVICE}.")
    number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (number and least <= value <= most and value % 1 == 0):
        raise UsageError(
            f"`{name}` must be a whole number from {least} to {most:,}, not {brief(value)}."
        )
    return int(value)


def whole_or_none(name: str, value: Any, least: int = 1, most: int = 10**9) -> int | None:
    """`whole_number`, for an argument that may be None."""
    return None if value is None else whole_number(name, value, least, most)


def describe(error: BaseException) -> str:
    """A short description of `error`, with its class's name unless it is Randori's."""
    if isinstance(error, RandoriError):
        return str(error)
    return scrubbed(f"{type(error).__name__}: {error}")


def brief(value: object) -> str:
    """A repr short enough to quote in a message."""
    text = " ".join(scrubbed(repr(value)).split())
    return text if len(text) <= 100 else f"{text[:97]}..."
