"""The public interface as text: Python's names, the commands, the settings and the routes.

An entry is a line, and its parts are indented below it as `name: description`.
"""

import ast
import inspect
import re
import textwrap
from pathlib import Path
from typing import Protocol

import pydantic
import typer.main
from contract import elsewhere
from contract.cases import CASES
from helpers import as_json

import randori
import randori.client
import randori.toolkit
from randori.cli.main import app

FILE = Path(__file__).with_name("surface.txt")
RENEW = "make surface"
_HEADING = f"# The public interface. `{RENEW}` writes this file.\n"
_REQUIRED = "required"
_PROTOCOLS = ("__call__", "__enter__", "__exit__", "__iter__", "__len__")

# Users are handed these, and never make one.
_HANDED = (
    "ActInput",
    "Batch",
    "Checkup",
    "Control",
    "EnvSpec",
    "Episode",
    "Evaluation",
    "Matchups",
    "Rollout",
    "SeatGroup",
    "Step",
    "TrackedRun",
    "Transition",
)
# These have no underscore because other rooms use them, and are not promised.
_INTERNAL = {
    "Algorithm": "can_be_served can_join_league is_for_teams learns_from_data",
    "Batch": "inputs is_logged_action magnet_params split take teacher_params",
    "CompiledEnv": "layout restore snapshot",
    "Context": "inference teacher",
    "PolicyLearner": "train_state",
    "Report": "absorb facing first_episodes keep_only_counts outcomes outcomes_pending undescribed",
    "Rollout": "carried cut_memories cut_observations join memories order is_logged_action "
    "teacher_params",
}
# Of these, only the members named here are promised.
_PROMISED = {
    "ActInput": "greedy masks memory observations seats streams",
    "ActOutput": "actions memory",
    "Agent": "act probabilities seed value",
    "CustomAgent": "act check_fit choose from_data from_state group memory_size probabilities seed "
    "state to_data value",
    "Env": "copies layout reset step",
    "EnvSpec": "groups seats",
    "SeatGroup": "action_space masked observation_space seats",
    "Step": "acting final_observations finished masks observations rewards terminated truncated",
}


def current(folder, call):
    """Every entry. `call` makes a call in another process, which serves a run in `folder`."""
    with CASES["pg"].short.begin(folder / "served") as trainer:  # It has masks and seats.
        trainer.save()
    routes = _routes(call(elsewhere.served_description, trainer.run))
    with CASES["muzero"].short.begin(folder / "searching") as trainer:
        searching = {
            f"a searching agent's {name}()": _parameters(getattr(trainer.agent, name))
            for name in ("search", "with_simulations")
        }
    commands = _commands(typer.main.get_command(app))
    return dict([*_python(), *searching.items(), *commands, *_settings(), *routes])


def as_text(entries):
    lines = [_HEADING]
    for name, parts in entries.items():
        lines += [name, *(f"    {part}: {words}" for part, words in parts.items())]
    return "\n".join(lines) + "\n"


def from_text(text):
    entries = {}
    for line in text.removeprefix(_HEADING).splitlines():
        if line.startswith(" "):
            part, words = line.strip().split(": ", 1)
            entries[next(reversed(entries))][part] = words
        elif line:
            entries[line] = {}
    return entries


def breaks(old, new):
    """What a program that was written against `old` could trip over in `new`."""
    found = [f"{name} is gone" for name in old if name not in new]
    for name in filter(new.__contains__, old):
        for part, before in old[name].items():
            if (after := new[name].get(part)) is None:
                found.append(f"{name} has lost {part}")
            elif not _allows(before, after):
                found.append(f"{name} had {part} as `{before}`, and now has it as `{after}`")
        for part, words in new[name].items():
            if part not in old[name] and _REQUIRED in words.split(", "):
                found.append(f"{name} now needs {part}")
    return found


def _allows(before, after):
    """Each fact is a promise, except that something is required."""
    old, new = set(before.split(", ")), set(after.split(", "))
    return old - {_REQUIRED} <= new and (_REQUIRED in old or _REQUIRED not in new)


def _python():
    for module in (randori, randori.toolkit, randori.client):
        for name in sorted(module.__all__):
            thing, name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(thing):
                yield from _class(name, thing)
            else:
                yield (f"{name}()", _parameters(thing)) if callable(thing) else (name, {})


def _class(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("randori")]
    if issubclass(kind, pydantic.BaseModel):
        yield f"class {name}", dict.fromkeys(sorted(kind.model_fields), "setting")
        return
    members, methods = {}, {}
    for base in reversed(ours):
        members |= dict.fromkeys([*inspect.get_annotations(base), *_assigned(base)], "attribute")
        for member, value in vars(base).items():
            if inspect.isroutine(value) and not hasattr(value, "attrname"):  # A cached property.
                methods[member], members[member] = value, "method"
            else:
                members[member] = "attribute"
    for member in (
        methods if Protocol in kind.__bases__ else vars(kind).get("__abstractmethods__", ())
    ):
        members[member] += f", {_REQUIRED}"
    public = {m: members[m] for m in sorted(members) if m[0] != "_" or m in _PROTOCOLS}
    internal = _INTERNAL.get(kind.__name__, "").split()
    if kind.__name__ in _PROMISED:
        internal = public.keys() - _PROMISED[kind.__name__].split()
    public = {member: words for member, words in public.items() if member not in internal}
    errors = [base.__name__ for base in kind.__mro__[1:-2] if issubclass(kind, Exception)]
    yield f"class {name}", public | dict.fromkeys(errors, "base class")
    is_ours = getattr(kind.__init__, "__module__", "").startswith("randori")
    if is_ours and kind.__name__ not in _HANDED:
        parts = _parameters(kind.__init__, skip=1)
        yield f"{name}()", {part: words for part, words in parts.items() if part not in internal}
    for member in (each for each in public if each in methods and each[0] != "_"):
        bound = isinstance(methods[member], classmethod | staticmethod)
        yield f"{name}.{member}()", _parameters(getattr(kind, member), skip=int(not bound))


def _assigned(kind):
    """The attributes that a class gives its instances."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
        stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if stored and getattr(node.value, "id", None) == "self":
            yield node.attr


def _parameters(function, skip=0):
    parts = {}
    for place, each in enumerate(list(inspect.signature(function).parameters.values())[skip:], 1):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            parts["*" if each.kind is each.VAR_POSITIONAL else "**"] = "any more"
            continue
        facts = [f"position {place}"] * (each.kind is not each.KEYWORD_ONLY)
        facts += ["keyword"] * (each.kind is not each.POSITIONAL_ONLY)
        facts.append(_REQUIRED if each.default is each.empty else _default(each.default))
        parts[each.name] = ", ".join(facts)
    return parts


def _default(value):
    is_plain = value is None or isinstance(value, bool | int | float | str)
    return f"default {value!r}" if is_plain else "optional"


def _commands(group):
    for name, command in sorted(group.commands.items()):
        parts, place = {}, 0
        for each in command.params:
            if is_argument := each.param_type_name == "argument":
                facts = ["takes a value", *["repeatable"] * (each.nargs == -1)]
            else:
                facts = ["switch" if each.is_flag else "takes a value"]
                facts += ["repeatable"] * each.multiple
            if each.required:
                facts.append(_REQUIRED)
            elif each.default is not None and each.default is not False:
                facts.append(_default(each.default))
            place += is_argument
            names = [f"argument {place}"] if is_argument else [*each.opts, *each.secondary_opts]
            parts |= dict.fromkeys(names, ", ".join(facts))
        yield f"command randori {name}", parts
    yield "command randori", {flag: "switch" for each in group.params for flag in each.opts}


def _settings():
    listing = as_json("list")
    for name in [*sorted({case.short.algorithm for case in CASES.values()}), "league"]:
        names = sorted(each["name"] for each in as_json(f"list {name}")["settings"])
        yield f"settings of {name}", dict.fromkeys(names, "setting")
    for kind in ("algorithms", "environments", "players", "cluster options"):
        names = sorted(each["name"].partition("=")[0] for each in listing[kind])
        yield f"names of {kind}", dict.fromkeys(names, "known")


def _routes(description):
    def fields(content):
        schema = content.get("content", {}).get("application/json", {}).get("schema", {})
        while "$ref" in schema:
            schema = description["components"]["schemas"][re.sub(".*/", "", schema["$ref"])]
        return sorted(schema.get("properties", ())), schema.get("required", ())

    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            names, needed = fields(operation.get("requestBody", {}))
            parts = {f"body {n}": "field" + f", {_REQUIRED}" * (n in needed) for n in names}
            parts |= {f"reply {n}": "field" for n in fields(operation["responses"]["200"])[0]}
            yield f"route {method.upper()} {path}", parts
