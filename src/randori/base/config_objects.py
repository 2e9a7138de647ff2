"""An environment's arguments that are dataclasses or pydantic models, and setting their fields.

A run stores such a config as a dict of its fields and the bare name of its class. The class is
found again through the environment's own code, so a stored run names nothing to import.
"""

import contextlib
import dataclasses
import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, cast

import pydantic
from pydantic_core import to_jsonable_python

from randori.base.errors import UsageError, brief, unknown

CLASS_KEY = "$class"


def is_config(value: object) -> bool:
    """Whether `value` is an instance of a dataclass or a pydantic model."""
    return _is_config_class(type(value))


def fields_of(config: Any) -> dict[str, Any]:
    """The values that would build `config` again."""
    return {name: getattr(config, name) for name in _field_names(type(config))}


def as_stored(config: object) -> dict[str, Any] | None:
    """`config` as JSON data, or None if it could not be built again from that."""
    with contextlib.suppress(Exception):  # Its fields, checks and equality are the user's.
        fields = to_jsonable_python(fields_of(config))
        if _with_fields(None, type(config), fields, "") == config:
            return {CLASS_KEY: type(config).__name__, **fields}
    return None


def is_stored(value: object) -> bool:
    """Whether `as_stored` gave `value`."""
    return isinstance(value, dict) and CLASS_KEY in value


def configured(
    find_constructor: Callable[[], Any], arguments: Mapping[str, Any], changes: Mapping[str, Any]
) -> dict[str, Any]:
    """`arguments` and then `changes`, with configs built and each `name.field` set.

    A dict that is given for a config sets those fields, and leaves the rest.
    """
    values: dict[str, Any] = {}
    for layer in arguments, changes:
        for key in sorted(layer, key=lambda key: str(key).count(".")):
            name, *path = str(key).split(".")
            if not (path or type(layer[key]) is dict):
                values[key] = layer[key]
                continue
            default, hint = _parameter(constructor := find_constructor(), name)
            if is_stored(layer[key]) and not path:
                fields = dict(layer[key])
                cls = _class_named(fields.pop(CLASS_KEY), [hint, type(default)], constructor, name)
                values[name] = _with_fields(None, cls, fields, name)
            else:
                values[name] = _changed(values.get(name, default), hint, path, layer[key], name)
    return values


def _changed(current: Any, hint: Any, path: list[str], value: Any, place: str) -> Any:
    """A copy of `current`, whose annotation is `hint`, with `value` at `path` within it."""
    cls = type(current) if is_config(current) else _config_class_in(hint)
    if cls is not None and (path or type(value) is dict):
        fields = {".".join(path): value} if path else value
        if not (is_config(current) or current is None):
            fields, current = {**current, **fields}, None
        return _with_fields(current, cls, fields, place)
    if not path:
        return _converted(hint, value, place) if "." in place else value
    if not isinstance(current, Mapping | None):
        raise UsageError(f"`{place}` is {brief(current)}, so it has no field `{path[0]}`.")
    table = dict(current or {})
    inner = _changed(table.get(path[0]), Any, path[1:], value, f"{place}.{path[0]}")
    return table | {path[0]: inner}


def _with_fields(base: Any, cls: Any, values: Mapping[str, Any], place: str) -> Any:
    """An instance of `cls` with `values`, and otherwise like any `base`."""
    names, hints = _field_names(cls), _hints(cls)
    fields = {} if base is None else fields_of(base)
    for key, value in values.items():
        name, *path = str(key).split(".")
        if name not in names:
            raise unknown(f"field of `{place}`:", name, names)
        current = fields.get(name, _field_default(cls, name))
        fields[name] = _changed(current, hints.get(name, Any), path, value, f"{place}.{name}")
    try:
        if issubclass(cls, pydantic.BaseModel):
            return cls(**{cls.model_fields[n].alias or n: each for n, each in fields.items()})
        return cls(**fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, [place, *first["loc"]]))
        raise UsageError(f"`{where}` is not valid: {first['msg']}.") from None
    except (TypeError, ValueError) as error:
        raise UsageError(f"Could not build `{place}`: {error}") from None


def _converted(hint: Any, value: Any, place: str) -> Any:
    """`value` as the type of its field: a tuple, a path, a date or an enum, say."""
    if value is None:
        return None
    try:
        adapter = pydantic.TypeAdapter(hint)
    except Exception:  # A type that pydantic does not know.
        return value
    try:
        return adapter.validate_python(value)
    except pydantic.ValidationError as error:
        if hint is str and isinstance(value, int):
            return str(value)
        reason = error.errors()[0]["msg"]
        raise UsageError(f"`{place}` cannot be {brief(value)}: {reason}.") from None


def _is_config_class(cls: object) -> bool:
    return isinstance(cls, type) and (
        dataclasses.is_dataclass(cls) or pydantic.BaseModel in cls.__mro__
    )


def _config_class_in(hint: Any) -> Any:
    """The config class in an annotation such as `Config | None`, unless that allows a dict too."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    options = set(typing.get_args(hint) if is_union else [hint]) - {type(None)}
    return options.pop() if len(options) == 1 and all(map(_is_config_class, options)) else None


def _field_names(cls: Any) -> list[str]:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls) if field.init]
    return list(cls.model_fields)


def _field_default(cls: Any, name: str) -> Any:
    """A field's default, or None if it has none."""
    if not dataclasses.is_dataclass(cls):
        field = cls.model_fields[name]
        return None if field.is_required() else field.get_default(call_default_factory=True)
    field = cls.__dataclass_fields__[name]
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return None if field.default is dataclasses.MISSING else field.default


def _hints(thing: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(thing)
    except Exception:  # An annotation may name what is imported only for a type checker.
        return {}


def _parameter(constructor: Any, name: str) -> tuple[Any, Any]:
    """The default of a parameter, or else None, and its annotation."""
    default = None
    with contextlib.suppress(KeyError, TypeError, ValueError):
        default = inspect.signature(constructor).parameters[name].default
    function = getattr(constructor, "func", constructor)
    hints = _hints(cast(Any, function).__init__ if inspect.isclass(function) else function)
    return None if default is inspect.Parameter.empty else default, hints.get(name, Any)


def _class_named(class_name: str, hints: list[Any], constructor: Any, name: str) -> Any:
    """The config class of this name, among `hints` or else in the constructor's own package."""
    module = str(getattr(getattr(constructor, "func", constructor), "__module__", ""))
    package = module.partition(".")[0]
    nearby = [module, *(each for each in list(sys.modules) if each.partition(".")[0] == package)]
    declared = [each for hint in hints if (each := _config_class_in(hint))]
    candidates = [*declared, *(child for each in declared for child in each.__subclasses__())]
    candidates += [
        getattr(sys.modules.get(each), class_name, None) for each in [*nearby, "__main__"]
    ]
    for each in filter(_is_config_class, candidates):
        if each.__name__ == class_name:
            return each
    raise UsageError(
        f"The argument `{name}` was a {brief(class_name)}, and the environment's code has no such "
        "class. Annotate the parameter with it, or give the argument again."
    )
