"""Text that people write, and text that is shown to them."""

import codecs
import json
from collections.abc import Mapping
from pathlib import Path

from randori.base.errors import UsageError


def read_text(path: Path, what: str, max_mebibytes: int) -> str:
    """A file as editors save it: UTF-8 or UTF-16, with any line ends.

    A byte of another encoding becomes U+FFFD, which does no harm in a comment.
    """
    try:
        with path.open("rb") as file:
            content = file.read(max_mebibytes * 2**20 + 1)
    except OSError as error:
        raise UsageError(f"Could not read the {what} {path}: {error.strerror}.") from None
    if len(content) > max_mebibytes * 2**20:
        raise UsageError(f"{path} is larger than {max_mebibytes} MiB, the limit for a {what}.")
    text = content.decode(encoding_of(content), errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " ")


def encoding_of(start: bytes) -> str:
    """UTF-16 for a file that begins with its mark, and otherwise UTF-8."""
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def printable(text: str) -> str:
    """The user's `text`, with anything that could steer a terminal spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def format_number(value: float | None) -> str:
    """A number to about four significant figures, without an exponent where that reads well."""
    if value is None:
        return "-"
    value = 0 if abs(value) < 1e-14 else value  # What is left when shares of a reward cancel.
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def shown(value: object) -> str:
    """A setting's value, as it would be typed."""
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def listed(values: Mapping[str, object]) -> str:
    """Several named values, as they would be typed."""
    return ", ".join(f"{name}={shown(value)}" for name, value in values.items())
