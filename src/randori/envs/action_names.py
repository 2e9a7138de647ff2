"""The names of discrete actions, for wherever a move is shown or typed."""

import re
from collections.abc import Mapping

from randori.envs.env import Env, TextRenderable


def action_name(env: Env, copy: int, seat: int, action: int) -> str | None:
    """What an action is called in one copy at this moment, if it is more than its number."""
    name = env.action_name(copy, seat, action) if isinstance(env, TextRenderable) else None
    return None if name == str(action) else name


def is_number(word: str) -> bool:
    """Whether `word` could be an action's number."""
    return re.fullmatch("-?[0-9]{1,18}", word) is not None


def action_named(word: str, names: Mapping[int, str | None]) -> int | None:
    """The one action in `names` that `word` stands for, if there is just one.

    Case matters only if it tells two apart. A name's spaces may be left out, or be underscores.
    """
    plain = {action: _plain(name) for action, name in names.items() if name}
    found = [action for action, name in plain.items() if name == _plain(word)]
    folded = _plain(word).casefold()
    found = found or [action for action, name in plain.items() if name.casefold() == folded]
    return found[0] if len(found) == 1 else None


def _plain(name: str) -> str:
    return re.sub(r"[\s_]", "", name)
