"""The OpenAPI document, which has the very spaces that a server was started with."""

from collections.abc import Sequence
from typing import Any

from randori.base.types import State
from randori.serving.calls import KINDS, READERS
from randori.serving.limits import MOST_CALLS
from randori.serving.wire import Wire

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

    def __init__(self, wires: Sequence[Wire]) -> None:
        self._wires = wires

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
        calls = {"type": "array", "maxItems": MOST_CALLS, "items": {"anyOf": entries}}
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
