"""The environment arguments for an evaluation: those given, and those the players trained with."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

from randori.base import arguments, user_code
from randori.base.errors import UsageError, error_context
from randori.base.text import listed, shown
from randori.base.types import State
from randori.registry.environments import EnvLike, may_have_side_effects
from randori.registry.players import Origin, PlayerSpec
from randori.registry.references import portable_name

_MAX_LISTED = 4
_UNKNOWN = {"$literal": None, "object": "that of an unknown stage"}  # As `arguments` stores one.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EnvArguments:
    """The arguments for `environments.opened`. `changes` override `initial`, as a stage's do."""

    initial: Mapping[str, Any]
    changes: Mapping[str, Any]
    one_copy: bool = False  # Whether a player trained with one, so that no more may be possible.

    def shown(self) -> State:
        """The arguments in force, as JSON with no secret."""
        return arguments.shown(arguments.store({**self.initial, **self.changes}))


def arguments_for(
    env: EnvLike, given: Mapping[str, Any] | None, *players: PlayerSpec | None, trust_code: bool
) -> EnvArguments:
    """The `agreed_arguments` of players that have been looked up."""
    return agreed_arguments(
        env, given or {}, [(p.name, p.origin) for p in players if p is not None], trust_code
    )


def agreed_arguments(
    env: EnvLike,
    given: Mapping[str, Any],
    origins: Iterable[tuple[str, Origin | None]],
    trust_code: bool,
) -> EnvArguments:
    """The `given` arguments, and each other with which the named players trained on `env`.

    Where those players disagree, the user is asked.
    """
    runs = {name: o for name, o in origins if o is not None and is_same_env(o.record.env, env)}
    changes = {name: _changes_of(origin) for name, origin in runs.items()}
    trained = {name: origin.record.env_args | changes[name] for name, origin in runs.items()}
    inherited: State = {}
    keys = dict.fromkeys(key for each in trained.values() for key in each)
    for key in (key for key in keys if not arguments.is_replaced(key, given)):
        values = {name: {key: each[key]} if key in each else {} for name, each in trained.items()}
        first, value = next((name, value) for name, value in values.items() if value)
        if not all(arguments.same_task(value, other, unknown=True) for other in values.values()):
            raise _disagreement_error(key, values)
        with error_context(first):
            recalled = arguments.recall(value)
            if not (trust_code or runs[first].is_trusted):
                arguments.refuse_references(recalled)
            inherited |= recalled
    if inherited:
        who = next(iter(runs)) if len(runs) == 1 else "the players"
        stated = listed(EnvArguments(inherited, {}).shown())
        log.warning("Playing with %s, as %s trained.", stated, who)
    # An environment that stages adjust need not take those arguments when it is built.
    staged = {key for each in changes.values() for key in each}
    every = {**inherited, **given}
    only_staged = staged - {key for origin in runs.values() for key in origin.record.env_args}
    return EnvArguments(
        {key: value for key, value in every.items() if key not in only_staged},
        {key: value for key, value in every.items() if key in staged},
        any(o.record.settings.get("envs") == 1 for o in runs.values())
        and may_have_side_effects(env),
    )


def is_same_env(recorded: str | None, env: EnvLike) -> bool:
    """Whether a run's record names `env`. Its file may have moved, or be given as a module."""

    def identity(name: str) -> str:
        if not user_code.is_reference(name):
            return name
        place, _, attribute = name.rpartition(":")
        last = PureWindowsPath(place).name  # That splits at either kind of slash.
        return f"{last.removesuffix('.py').rpartition('.')[2]}:{attribute}"

    named = portable_name(env)
    return recorded is not None and named is not None and identity(recorded) == identity(named)


def _changes_of(origin: Origin) -> State:
    if origin.env_changes is not None:
        return origin.env_changes
    stages = origin.record.settings.get("stages", [])
    return {key: _UNKNOWN for stage in stages for key in stage.get("env_args", {})}


def _disagreement_error(key: str, values: Mapping[str, State]) -> UsageError:
    examples: dict[str, str] = {}
    for name, value in values.items():
        examples.setdefault(shown(arguments.shown(value)[key]) if value else "its default", name)
    some = ", ".join(f"{value} ({name})" for value, name in list(examples.items())[:_MAX_LISTED])
    return UsageError(
        f"These players trained with different values of `{key}`: {some}. Which should they all "
        f"play with? Give --env-arg {key}=VALUE."
    )
