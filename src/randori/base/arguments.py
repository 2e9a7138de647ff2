"""An environment's arguments: as a run stores them, as they are shown, and as they are passed.

Stored arguments are JSON. A value that JSON lacks is `{"$literal": its repr}`, and an object with
no literal is `{"$literal": null, "object": a description}`. A dataclass or pydantic model is as
in `config_objects`. Secrets are masked in all of them.
"""

import ast
import contextlib
import dataclasses
import enum
import hashlib
import json
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from randori.base import config_objects, secrets
from randori.base.errors import UsageError, brief
from randori.base.types import State

_LITERAL, _OBJECT = "$literal", "object"
_UNKNOWN = "<an object that was not recorded>"
_TABLES = ("env_args", "eval_env_args", "env_changes")  # The keys under which arguments are held.
_MAX_DESCRIPTION, _MAX_DEPTH = 200, 6


def store(arguments: Mapping[str, Any]) -> State:
    """`arguments` as a run keeps them."""
    return {name: _stored(name, value) for name, value in arguments.items()}


def missing(stored: Mapping[str, Any]) -> list[str]:
    """The names of the `stored` arguments that must be given again: secrets and objects."""
    return [name for name, value in stored.items() if _is_object(value) or secrets.is_masked(value)]


def recall(stored: Mapping[str, Any], given: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The `stored` arguments, under those that are `given`. Refuses if any is still missing."""
    rest = {name: value for name, value in stored.items() if not is_replaced(name, given or {})}
    for key in given or {}:  # A secret field may be given again by itself.
        name, _, field = key.partition(".")
        if isinstance(rest.get(name), dict) and secrets.is_masked(rest[name].get(field)):
            rest[name] = rest[name] | {field: given[key]}  # type: ignore[index]
    for name in missing(rest):
        raise _not_kept(name, rest[name])
    return {name: _recalled(value) for name, value in rest.items()} | dict(given or {})


def secret_place(name: str, value: Any) -> str:
    """The argument with a masked `value`, or in a config the field of it that is masked."""
    fields = value if config_objects.is_stored(value) else {}
    return next((f"{name}.{key}" for key, each in fields.items() if secrets.is_masked(each)), name)


def is_replaced(name: str, given: Mapping[str, Any]) -> bool:
    """Whether `given` has the argument or field `name`, or the whole of which it is a field."""
    return any(f"{name}.".startswith(f"{key}.") for key in given)


def shown(stored: Mapping[str, Any]) -> State:
    """The `stored` arguments as JSON for people, with text for what JSON lacks."""

    def show(value: Any) -> Any:
        if _is_object(value):
            return value.get(_OBJECT, _UNKNOWN)
        if config_objects.is_stored(value):
            return {name: each for name, each in value.items() if name != config_objects.CLASS_KEY}
        return value[_LITERAL] if _is_literal(value) else value

    return {name: secrets.masked(show(value), name) for name, value in stored.items()}


def same_task(first: Mapping[str, Any], second: Mapping[str, Any], unknown: bool = False) -> bool:
    """Whether two sets of stored arguments are equal but for their secrets.

    `unknown` is the answer for an object of which one of them has no description.
    """

    def equal(name: str) -> bool:
        pair = first[name], second[name]
        if all(map(_is_object, pair)) and not all(_OBJECT in each for each in pair):
            return unknown
        if any(map(_is_object, pair)) and any(map(config_objects.is_stored, pair)):
            return unknown  # The first release did not store configs.
        with contextlib.suppress(UsageError):  # A variable that is not set is left as its name.
            pair = _looked_up(name, pair[0]), _looked_up(name, pair[1])
        if not _is_literal(pair[0]) and secrets.MASK in pair:  # Any secret will do for a mask.
            return all(_is_hidden(name, each) for each in pair)
        return bool(secrets.masked(pair[0], name) == secrets.masked(pair[1], name))

    return first.keys() == second.keys() and all(map(equal, first))


def resolve(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`arguments` as the environment gets them, with each `env:NAME` replaced by its value."""
    for name in (name for name, value in arguments.items() if secrets.is_masked(value)):
        raise _not_kept(name, arguments[name])
    resolved = {name: _looked_up(name, value) for name, value in arguments.items()}
    secrets.remember(resolved)
    return resolved


def refuse_references(arguments: Mapping[str, Any]) -> None:
    """Refuse any `env:NAME` in arguments that come from a run which is not trusted.

    Someone else's run could otherwise have the environment send a variable's value to them.
    """

    def has_reference(value: Any) -> bool:
        if isinstance(value, dict | list | tuple):
            return any(map(has_reference, value.values() if isinstance(value, dict) else value))
        return isinstance(value, str) and bool(secrets.REFERENCE.fullmatch(value))

    for name, value in arguments.items():
        if has_reference(value):
            raise UsageError(
                f"The run's argument `{name}` is {brief(value)}, which would read your environment "
                "variables. If you trust the run, pass --trust-code. Or give that argument with "
                "--env-arg."
            )


def masked_within(tree: Any) -> Any:
    """A copy of some settings, a record or a result, with the secrets of any arguments masked."""
    if isinstance(tree, list | tuple):
        return [masked_within(each) for each in tree]
    if not isinstance(tree, dict):
        return tree
    if tree.get("setting") in _TABLES:  # An entry in a run's log of changes.
        return secrets.masked(tree)
    return {
        key: secrets.masked(value, key)
        if str(key).partition(".")[0] in _TABLES
        else masked_within(value)
        for key, value in tree.items()
    }


def _not_kept(name: str, value: Any) -> UsageError:
    if _is_object(value):
        return UsageError(
            f"The run could not store the environment argument `{name}`. Give it again, with "
            "--env-arg."
        )
    name = secret_place(name, value)
    return UsageError(
        f"The environment argument `{name}` holds a secret, which runs do not store. Give it "
        f"again. As {name}=env:VARIABLE, it is read from that environment variable each time."
    )


def _looked_up(name: str, value: Any) -> Any:
    """`value` itself, unless it has a reference to an environment variable in it."""
    if type(value) in (dict, list, tuple):
        old = list(value.values() if isinstance(value, dict) else value)
        new = [_looked_up(name, each) for each in old]
        if all(a is b for a, b in zip(old, new, strict=True)):
            return value  # The caller may mean to share this very list with the environment.
        return dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)
    if not (isinstance(value, str) and (reference := secrets.REFERENCE.fullmatch(value))):
        return value
    if reference[1] not in os.environ:
        raise UsageError(
            f"The environment argument `{name}` is {value}, but the variable {reference[1]} is not "
            "set. Export it first."
        )
    secrets.remember(os.environ[reference[1]], "key")
    return os.environ[reference[1]]


def _is_hidden(name: str, value: Any) -> bool:
    is_reference = isinstance(value, str) and secrets.REFERENCE.fullmatch(value)
    return bool(is_reference) or secrets.masked(value, name) == secrets.MASK


def _stored(name: str, value: Any) -> Any:
    if config_objects.is_config(value):
        value = config_objects.as_stored(value) or value
    value = secrets.masked(value.item() if isinstance(value, np.generic) else value, name)
    with contextlib.suppress(TypeError, ValueError):
        if json.loads(text := json.dumps(value, allow_nan=False)) == value:
            return secrets.masked(json.loads(text), name)  # It may have been a subclass of dict.
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        if ast.literal_eval(repr(value)) == value:
            return {_LITERAL: secrets.masked(repr(value))}
    text = _described(name, value, 0)
    if len(text) > _MAX_DESCRIPTION:
        text = f"{text[:_MAX_DESCRIPTION]}... #{_digest(text.encode())}"
    return {_LITERAL: None, _OBJECT: text}


def _described(name: object, value: Any, depth: int) -> str:
    """Text that tells objects apart by their content, and is the same in every process."""
    kind = type(value).__name__
    if depth > _MAX_DEPTH:
        return kind

    def fields(values: Mapping[Any, Any]) -> str:
        return ", ".join(f"{k}={_described(k, v, depth + 1)}" for k, v in values.items())

    if hasattr(value, "__qualname__"):  # A class or a function.
        return str(value.__qualname__)
    if hasattr(value, "shape") and hasattr(value, "__array__") and value.shape:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        return f"{kind}{list(array.shape)} #{_digest(content)}"
    if isinstance(value, Mapping):
        return f"{{{fields(value)}}}"
    if hasattr(value, "_asdict"):
        return f"{kind}({fields(value._asdict())})"
    if isinstance(value, list | tuple | set | frozenset):
        items = [_described(name, each, depth + 1) for each in value]
        return f"[{', '.join(items if isinstance(value, list | tuple) else sorted(items))}]"
    if dataclasses.is_dataclass(value):
        own = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return f"{kind}({fields(own)})"
    public = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    if public and not isinstance(value, enum.Enum):
        return f"{kind}({fields(public)})"
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(secrets.masked(value, name)))
    return str(secrets.masked(text))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _recalled(value: Any) -> Any:
    return ast.literal_eval(value[_LITERAL]) if _is_literal(value) else value


def _is_literal(value: Any) -> bool:
    return isinstance(value, dict) and _LITERAL in value


def _is_object(value: Any) -> bool:
    return _is_literal(value) and value[_LITERAL] is None
