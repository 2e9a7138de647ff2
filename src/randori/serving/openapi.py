"""The OpenAPI document, which has the very spaces that a server was started with.

An OpenAPI document as one page, with no script and nothing from another host.
"""

import json
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from randori.base.types import State
from randori.serving.json_codec import JsonCodec
from randori.serving.limits import MAX_CALLS
from randori.serving.messages import KINDS, READERS

POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 54rem; margin: 2rem auto; padding: 0 1rem }
h2 { font: 600 1.1rem monospace; margin-top: 2.5rem }
td { padding: .2rem 1rem .2rem 0; vertical-align: top }
pre { overflow: auto; max-height: 24rem; background: #8882; padding: .5rem }
"""


def page(document: State) -> str:
    """The whole page."""
    title, about = (escape(document["info"][name]) for name in ("title", "description"))
    sections = [
        _section(method, path, operation)
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    ]
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>'
        f"<style>{_STYLE}</style><h1>{title}</h1><p>{about} To generate a client, use "
        f'<a href="openapi.json">openapi.json</a>.</p>{"".join(sections)}</html>'
    )


def _section(method: str, path: str, operation: State) -> str:
    parts = [f"<h2>{method.upper()} {escape(path)}</h2><p>{escape(operation['summary'])}</p>"]
    if "requestBody" in operation:
        body = _schema(operation["requestBody"])
        parts += [
            _table(
                (name, "needed" * (name in body["required"]), field.get("description", ""))
                for name, field in body["properties"].items()
            ),
            _folded("The body's schema", json.dumps(body, indent=1)),
        ]
    replies = operation["responses"]
    statuses = "\n".join(f"{status}  {each['description']}" for status, each in replies.items())
    reply = json.dumps(_schema(replies["200"]), indent=1)
    return "".join([*parts, _folded("The reply's schema", reply), _folded("Statuses", statuses)])


def _schema(message: State) -> State:
    return dict(message["content"]["application/json"]["schema"])


def _table(rows: Iterable[tuple[str, ...]]) -> str:
    cells = ("".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows)
    return f"<table>{''.join(f'<tr>{each}</tr>' for each in cells)}</table>"


def _folded(title: str, text: str) -> str:
    return f"<details><summary>{escape(title)}</summary><pre>{escape(text)}</pre></details>"


ABOUT = (
    "Begin an episode, ask for an action with each observation, and end it. A reward belongs to "
    "the episode's previous action. A call that is refused changes nothing."
)
BEARER: State = {
    "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    "security": [{"token": []}],
}

_TEXT, _COUNT = {"type": "string"}, {"type": "integer"}
_ANY_CALLER = {401: "The token is wrong.", 403: "The Host or Origin is foreign."}
_ANY_BODY = {
    400: "The body is not JSON.",
    408: "The body came too slowly.",
    413: "The body, the batch or the episode is too long.",
    422: "A field is wrong.",
}
_FULL = {429: "Too many episodes are open, or the learner is behind. Try again."}
_IN_EPISODE = {
    404: "There is no such episode.",
    409: "The episode has ended, or the step number is too old.",
    410: "The episode has expired.",
}


class Operations:
    """Each method gives the arguments with which to declare a route."""

    def __init__(self, codecs: Sequence[JsonCodec]) -> None:
        self._wires = codecs

    def call(self, kind: str) -> State:
        """For one of `KINDS`."""
        refusals = _ANY_BODY | _FULL | ({} if kind == "start" else _IN_EPISODE)
        operation = _operation(kind, KINDS[kind].__doc__ or "", self._reply(kind), refusals)
        extra = operation["openapi_extra"] = _request(self._body(kind))
        if kind == "start":
            operation["responses"][200]["links"] = {
                name: {"operationId": name, "parameters": {"episode": "$response.body#/episode"}}
                for name in KINDS
                if name != "start"
            }
        else:
            extra["parameters"] = [
                {"name": "episode", "in": "path", "required": True, "schema": _TEXT}
            ]
        return operation

    def batch(self) -> State:
        """For the route that takes many calls."""
        entries = []
        for kind in KINDS:
            body = self._body(kind)
            more: State = {"call": {"const": kind}} | (
                {} if kind == "start" else {"episode": _TEXT}
            )
            needed = [*more, *body.get("required", [])]
            entries.append(body | {"properties": more | body["properties"], "required": needed})
        calls = {"type": "array", "maxItems": MAX_CALLS, "items": {"anyOf": entries}}
        refusal = _object({"status": _COUNT, "detail": _TEXT, "field": _TEXT})
        each = {"anyOf": [*map(self._reply, ("start", "act", "end")), refusal]}
        about = "Make many calls at once. One that is refused has its own status in its reply."
        replies = _object({"replies": {"type": "array", "items": each}})
        operation = _operation("batch", about, replies, _ANY_BODY)
        return operation | {"openapi_extra": _request(_object({"calls": calls}))}

    def health(self) -> State:
        """For the route that says how the server stands."""
        fields = {"status": _TEXT, "episodes": _COUNT, "actions": _COUNT, "batches": _COUNT}
        reply = _object(fields) | {"additionalProperties": True}
        return _operation("health", "See how the server stands.", reply, {})

    def spaces(self) -> State:
        """For the route that gives the spaces."""
        return _operation(
            "spaces", "Get the spaces, as --spaces reads them.", {"type": "object"}, {}
        )

    def _body(self, kind: str) -> State:
        schema = READERS[kind].json_schema()
        fields = {
            name: {key: value for key, value in each.items() if key not in ("title", "default")}
            for name, each in schema["properties"].items()
        }
        for name in fields.keys() & self._wires[0].rules.keys():
            fields[name] = self._space(name)
        if kind == "start":
            seats = sorted(seat for wire in self._wires for seat in wire.group.seats)
            fields["seat"]["anyOf"][0] = {"type": "integer", "enum": seats}
        needed = list(schema.get("required", []))
        if kind == "act" and all(wire.needs_mask for wire in self._wires):
            needed.append("mask")
        elif "mask" in fields:
            fields["mask"] = {"anyOf": [fields["mask"], {"type": "null"}]}
        return _object(fields) | {"required": needed}

    def _reply(self, kind: str) -> State:
        if kind == "act":
            return _object({"action": _without_tuples(self._space("action"))})
        return _object({"episode": _TEXT} if kind == "start" else {})

    def _space(self, name: str) -> State:
        options = [wire.rules[name].shown for wire in self._wires]
        return options[0] if options.count(options[0]) == len(options) else {"anyOf": options}


def _operation(name: str, about: str, reply: State, refusals: dict[int, str]) -> State:
    refusal = _json(_object({"detail": _TEXT, "field": _TEXT}))
    responses = {200: {"description": "Done.", **_json(reply)}} | {
        status: {"description": why, **refusal}
        for status, why in sorted((_ANY_CALLER | refusals).items())
    }
    return {"operation_id": name, "summary": about, "responses": responses}


def _without_tuples(schema: Any) -> Any:
    """A looser `schema`. Some tools cannot check a reply against `prefixItems`."""
    if isinstance(schema, list):
        return list(map(_without_tuples, schema))
    if not isinstance(schema, dict):
        return schema
    loose = {key: _without_tuples(value) for key, value in schema.items()}
    if isinstance(loose.get("prefixItems"), list):
        loose["items"] = {"anyOf": loose.pop("prefixItems")}
    return loose


def _request(schema: State) -> State:
    return {"requestBody": {"required": bool(schema["required"]), **_json(schema)}}


def _json(schema: State) -> State:
    return {"content": {"application/json": {"schema": schema}}}


def _object(fields: State) -> State:
    shape = {"type": "object", "properties": fields, "required": list(fields)}
    return shape | {"additionalProperties": False}
