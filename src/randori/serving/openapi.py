"""The OpenAPI document for the spaces that a server was started with, and its HTML page."""

import json
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from randori.base.types import State
from randori.serving.json_codec import JsonCodec
from randori.serving.limits import MAX_CALLS
from randori.serving.messages import ADAPTERS, CALL_TYPES, MOVE_ADAPTER, MoveCall

ABOUT = (
    "Begin an episode, ask for an action with each observation, and end it. A reward belongs to "
    "the episode's previous action. A call that is refused changes nothing."
)
BEARER: State = {
    "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    "security": [{"token": []}],
}

_TEXT, _COUNT = {"type": "string"}, {"type": "integer"}
_ACCESS_ERRORS = {401: "The token is wrong.", 403: "The Host or Origin is not allowed."}
_BODY_ERRORS = {
    400: "The body is not JSON.",
    408: "The body came too slowly.",
    413: "The body, the batch or the episode is too long.",
    422: "A field is wrong.",
}
_BUSY_ERRORS = {429: "Too many episodes are open, or the learner is behind. Try again."}
_EPISODE_ERRORS = {
    404: "There is no such episode.",
    409: "The episode has ended, or the step number is too old.",
    410: "The episode has expired.",
}


class Operations:
    """The routes' OpenAPI descriptions, each as the arguments of FastAPI's route decorator."""

    def __init__(self, codecs: Sequence[JsonCodec]) -> None:
        self._codecs = codecs

    def call(self, kind: str) -> State:
        """The route for one of `CALL_TYPES`."""
        errors = _BODY_ERRORS | _BUSY_ERRORS | ({} if kind == "start" else _EPISODE_ERRORS)
        operation = _operation(kind, CALL_TYPES[kind].__doc__ or "", self._reply(kind), errors)
        extra = operation["openapi_extra"] = _request(self._body(kind))
        if kind == "start":
            operation["responses"][200]["links"] = {
                name: {"operationId": name, "parameters": {"episode": "$response.body#/episode"}}
                for name in CALL_TYPES
                if name != "start"
            }
        else:
            extra["parameters"] = [
                {"name": "episode", "in": "path", "required": True, "schema": _TEXT}
            ]
        return operation

    def batch(self) -> State:
        """The route that takes many calls."""
        entries = []
        for kind in CALL_TYPES:
            body = self._body(kind)
            more: State = {"call": {"const": kind}}
            if kind != "start":
                more["episode"] = _TEXT
            required = [*more, *body.get("required", [])]
            entries.append(body | {"properties": more | body["properties"], "required": required})
        calls = {"type": "array", "maxItems": MAX_CALLS, "items": {"anyOf": entries}}
        error = _object({"status": _COUNT, "detail": _TEXT, "field": _TEXT})
        each = {"anyOf": [*map(self._reply, ("start", "act", "end")), error]}
        description = (
            "Make many calls at once. One that is refused has its own status in its reply."
        )
        replies = _object({"replies": {"type": "array", "items": each}})
        operation = _operation("batch", description, replies, _BODY_ERRORS)
        return operation | {"openapi_extra": _request(_object({"calls": calls}))}

    def move(self) -> State:
        """The route that takes a position."""
        number = {"type": "number"}
        reply = {
            "action": _COUNT,
            "probabilities": {"type": "array", "items": number},
            "value": {"anyOf": [number, {"type": "null"}]},
            "seat": _COUNT,
        }
        errors = _BODY_ERRORS | {429: "Too many positions are waiting. Try again."}
        operation = _operation("move", MoveCall.__doc__ or "", _object(reply), errors)
        return operation | {"openapi_extra": _request(MOVE_ADAPTER.json_schema())}

    def health(self) -> State:
        """The health route."""
        fields = {"status": _TEXT, "episodes": _COUNT, "actions": _COUNT, "batches": _COUNT}
        reply = _object(fields) | {"additionalProperties": True}
        return _operation("health", "Get the server's status.", reply, {})

    def spaces(self) -> State:
        """The route that gives the spaces."""
        return _operation(
            "spaces", "Get the spaces, as --spaces reads them.", {"type": "object"}, {}
        )

    def _body(self, kind: str) -> State:
        schema = ADAPTERS[kind].json_schema()
        fields = {
            name: {key: value for key, value in each.items() if key not in ("title", "default")}
            for name, each in schema["properties"].items()
        }
        for name in fields.keys() & self._codecs[0].schemas.keys():
            fields[name] = self._space(name)
        if kind == "start":
            seats = sorted(seat for codec in self._codecs for seat in codec.group.seats)
            fields["seat"]["anyOf"][0] = {"type": "integer", "enum": seats}
        required = list(schema.get("required", []))
        if kind == "act" and all(codec.needs_mask for codec in self._codecs):
            required.append("mask")
        elif "mask" in fields:
            fields["mask"] = {"anyOf": [fields["mask"], {"type": "null"}]}
        return _object(fields) | {"required": required}

    def _reply(self, kind: str) -> State:
        if kind == "act":
            return _object({"action": _without_tuples(self._space("action"))})
        return _object({"episode": _TEXT} if kind == "start" else {})

    def _space(self, name: str) -> State:
        options = [codec.schemas[name].json_schema for codec in self._codecs]
        return options[0] if options.count(options[0]) == len(options) else {"anyOf": options}


def _operation(name: str, description: str, reply: State, errors: dict[int, str]) -> State:
    error = _json(_object({"detail": _TEXT, "field": _TEXT}))
    responses = {200: {"description": "Done.", **_json(reply)}} | {
        status: {"description": meaning, **error}
        for status, meaning in sorted((_ACCESS_ERRORS | errors).items())
    }
    return {"operation_id": name, "summary": description, "responses": responses}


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


# The /docs page.

CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 54rem; margin: 2rem auto; padding: 0 1rem }
h2 { font: 600 1.1rem monospace; margin-top: 2.5rem }
td { padding: .2rem 1rem .2rem 0; vertical-align: top }
pre { overflow: auto; max-height: 24rem; background: #8882; padding: .5rem }
"""


def docs_page(document: State) -> str:
    """The OpenAPI `document` as one HTML page, with no script and nothing from another host."""
    title, description = (escape(document["info"][name]) for name in ("title", "description"))
    sections = [
        _section(method, path, operation)
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    ]
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>'
        f"<style>{_STYLE}</style><h1>{title}</h1><p>{description} To generate a client, use "
        f'<a href="openapi.json">openapi.json</a>.</p>{"".join(sections)}</html>'
    )


def _section(method: str, path: str, operation: State) -> str:
    parts = [f"<h2>{method.upper()} {escape(path)}</h2><p>{escape(operation['summary'])}</p>"]
    if "requestBody" in operation:
        body = _schema(operation["requestBody"])
        parts += [
            _table(
                (name, "needed" if name in body["required"] else "", field.get("description", ""))
                for name, field in body["properties"].items()
            ),
            _details("The body's schema", json.dumps(body, indent=1)),
        ]
    replies = operation["responses"]
    statuses = "\n".join(f"{status}  {each['description']}" for status, each in replies.items())
    reply = json.dumps(_schema(replies["200"]), indent=1)
    return "".join([*parts, _details("The reply's schema", reply), _details("Statuses", statuses)])


def _schema(message: State) -> State:
    return dict(message["content"]["application/json"]["schema"])


def _table(rows: Iterable[tuple[str, ...]]) -> str:
    cells = ("".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows)
    return f"<table>{''.join(f'<tr>{each}</tr>' for each in cells)}</table>"


def _details(title: str, text: str) -> str:
    return f"<details><summary>{escape(title)}</summary><pre>{escape(text)}</pre></details>"
