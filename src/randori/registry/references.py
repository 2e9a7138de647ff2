"""References such as `file.py:name` to the user's environments and functions."""

from typing import Any

from randori.base import user_code
from randori.base.errors import UsageError, brief


def portable_name(thing: object) -> str | None:
    """A name by which a later process can find an environment or function, if there is one."""
    if isinstance(thing, str):
        return user_code.absolute(thing) if user_code.is_reference(thing) else thing
    return user_code.reference_to(thing)


def short_name(name: str | None) -> str:
    """A portable name without its file or module."""
    return user_code.short_name(name or "env")


def required_name(function: object) -> str | None:
    """A name for a function that the run needs, so that a resume which lacks it raises an error."""
    return portable_name(function) or (None if function is None else user_code.hold(function))


def find_function(role: str, given: Any) -> Any:
    """The user's function, which may be given by its name, or be None."""
    found = user_code.find(given) if isinstance(given, str) else given
    if found is not None and (not callable(found) or isinstance(found, type)):
        raise UsageError(f"`{role}` must be a function, not {brief(found)}.")
    return found
