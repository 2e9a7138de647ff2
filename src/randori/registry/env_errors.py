"""Short errors for what goes wrong while an environment is imported or made."""

import contextlib
import re
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium

from randori.base import imports
from randori.base.errors import UsageError, unknown

COUNT_ARGUMENTS = "copies", "num_envs"  # A factory with one of these makes the whole batch.
_PIP_REQUIREMENTS = {
    "Box2D": '"gymnasium[box2d]"',
    "ale_py": '"gymnasium[atari]"',
    "jax": '"gymnasium[jax]"',
    "mujoco": '"gymnasium[mujoco]"',
    "pygame": "pygame-ce",
    "pettingzoo": "pettingzoo pygame-ce",
    "pyspiel": "open-spiel",
    "mpe2": "mpe2",
}


def raising_frame(error: BaseException) -> traceback.FrameSummary:
    """The stack frame that raised `error`."""
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if frame.filename != imports.__file__][-1]


def refuse_unknown_argument(
    error: Exception, arguments: Mapping[str, Any], accepted: list[str]
) -> None:
    """Raise a short error if `error` is about one of `arguments` that is not taken."""
    extra = re.search(r"unexpected keyword argument '(.*?)'", str(error))
    if isinstance(error, TypeError) and extra and extra[1] in arguments:
        known = [name for name in accepted if name not in COUNT_ARGUMENTS]
        advice = "" if known else "The environment does not take it."
        raise unknown("environment argument", extra[1], known, advice) from None


@contextlib.contextmanager
def explaining_missing_modules() -> Iterator[None]:
    """Turn a failed import into advice on what to install."""
    try:
        yield
    except (ModuleNotFoundError, gymnasium.error.DependencyNotInstalled) as error:
        cause = error.__cause__ or error  # Gymnasium wraps the error that has the name.
        module = (getattr(cause, "name", None) or "").partition(".")[0]
        if not module:
            raise UsageError(f"The environment needs something that is missing: {error}") from None
        problem = f"The environment needs the module `{module}`, which is not installed."
        if module in _PIP_REQUIREMENTS:
            raise UsageError(f"{problem} Run: pip install {_PIP_REQUIREMENTS[module]}") from None
        # A module's name is no guide to its package's, and may be a typing error.
        frame = raising_frame(cause)
        has_file = not frame.filename.startswith("<")
        where = f" in {frame.filename}, line {frame.lineno}" if has_file else ""
        raise UsageError(f"{problem} Check the name{where}, or install its package.") from None
