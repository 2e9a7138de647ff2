"""The rendering of a page as one HTML file, which loads nothing and runs only its own script."""

import base64
import hashlib
import os
from pathlib import Path
from typing import Any

from markupsafe import Markup

from randori.base.errors import UsageError, brief
from randori.base.paths import user_path
from randori.registry.environments import EnvLike
from randori.registry.references import portable_name, short_name
from randori.reporting.page import template_environment
from randori.storage.outputs import Output, head

_TEMPLATES = Path(__file__).with_name("templates")


def render(name: str, *scripts: str, **values: Any) -> bytes:
    """The page of the template `name`, with those `scripts` inside it."""
    script = "".join((_TEMPLATES / each).read_text("utf-8") for each in scripts)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'"
    policy += f"; script-src 'sha256-{digest}'" if script else ""
    template = template_environment(__package__).get_template(f"{name}.html")
    return template.render(kind=name, script=Markup(script), policy=policy, **values).encode()


def page_output(path: str | os.PathLike[str], name: str, overwrite: bool) -> Output:
    """The place for a page of the template `name`. An earlier page of that kind is replaced."""
    if user_path(path).suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--out takes a file that ends in .html, not {brief(str(path))}.")
    marker = f'<meta name="generator" content="Randori {name}">'.encode()
    return Output(path, overwrite, lambda found: marker in head(found)[:400])


def title_of(env: EnvLike) -> str:
    """A game's name, without its file."""
    name = portable_name(env) or getattr(env, "__name__", type(env).__name__)
    return name if isinstance(env, str) and name == env else short_name(name)
