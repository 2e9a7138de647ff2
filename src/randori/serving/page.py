"""An OpenAPI document as one page, with no script and nothing from another host."""

import json
from collections.abc import Iterable
from html import escape

from randori.base.types import State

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
