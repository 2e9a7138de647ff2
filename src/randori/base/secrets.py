"""Recognises passwords, keys and tokens among a user's arguments, and masks them."""

import re
from collections.abc import Mapping
from typing import Any

MASK = "<secret>"
REFERENCE = re.compile(r"env:([A-Za-z_]\w*)")  # Stands for an environment variable's value.

# These match the last words of a name, so `password_file` and `max_tokens` are no secrets.
_ALWAYS = re.compile(
    r"(pass(word|wd|phrase)|(^|_)(pwd?|pass)|credentials?|authorization|cookies?"
    r"|(api|access|account|auth|app|client|encryption|licen[cs]e|master|private|secret|session"
    r"|signing|ssh|subscription)_?keys?)$"
)
_UNLESS_SHORT = re.compile(r"(token|secret|(^|_)(auth|bearer|sig|signature))$")
_IF_RANDOM = re.compile(r"(^|_)key$")
_SHORT = 3  # Characters, as in a board game's token="X".
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])\S{12,}")

# In each, the group `secret` is what to mask.
_IN_TEXT = [
    re.compile(pattern)
    for pattern in (
        r"://[^\s:/@]{0,256}:(?!\d+[/?#])(?P<secret>[^\s'\"]{1,1024})@",  # A URL's password.
        r"://(?P<secret>[^\s:/@]{16,1024})@",  # A token in place of its user.
        r"\bBearer (?P<secret>[\w.~+/=-]{8,})",
        r"\b(?P<secret>(sk|xox[abp]|glpat)-[\w-]{16,}|(gh[opsu]|github_pat|hf|sk_live)_\w{20,})",
        r"\b(?P<secret>AKIA[0-9A-Z]{16}|eyJ[\w-]{8,}\.eyJ[\w.-]{8,})",
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?P<secret>[^-]+)",
    )
]
# A query's or a connection string's name=value, and a 'name': 'value' as Python prints it.
_ASSIGNMENT = re.compile(
    r"(?<![\w-])(?P<name>[\w-]{1,64})(=|['\"]: (?=['\"]))"
    r"(?=(?P<quote>['\"])?(?P<secret>(?(quote)[^'\"]{1,4096}|[^\s&;,'\")]{1,4096})))"
)

# The secrets that this process has passed on. An environment's own errors may quote them.
_in_use: set[str] = set()


def masked(value: Any, name: object = "") -> Any:
    """A copy of plain data with `MASK` in place of each secret. `name` is the argument's."""
    return _replaced(value, str(name), set())


def is_masked(value: Any) -> bool:
    """Whether any part of `value` has been masked."""
    if isinstance(value, Mapping):
        return any(map(is_masked, value.values()))
    if isinstance(value, list | tuple):
        return any(map(is_masked, value))
    return isinstance(value, str) and MASK in value


def remember(value: Any, name: object = "") -> None:
    """Have `scrubbed` mask the secrets in `value` wherever they turn up."""
    _replaced(value, str(name), _in_use)


def scrubbed(text: str) -> str:
    """`text` without the secrets that are in use, or the passwords of any URLs."""
    for secret in sorted(_in_use, key=len, reverse=True):
        if len(secret) > _SHORT:
            text = text.replace(secret, MASK)
    return _without(_IN_TEXT[0], text, set())


def _replaced(value: Any, name: str, found: set[str]) -> Any:
    if type(value) is dict:
        # All that is under `credentials` is secret, whatever it is called there.
        outer = name if _ALWAYS.search(_words(name)) else None
        return {key: _replaced(each, outer or str(key), found) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_replaced(each, name, found) for each in value)
    if isinstance(value, bool) or not isinstance(value, str | bytes | int):
        return value
    if _is_secret(name, value):
        found.add(str(value))
        return MASK
    if isinstance(value, str):
        for pattern in (*_IN_TEXT, _ASSIGNMENT):
            value = _without(pattern, value, found)
    return value


def _is_secret(name: str, value: str | bytes | int) -> bool:
    words = _words(name)
    if not any(kind.search(words) for kind in (_ALWAYS, _UNLESS_SHORT, _IF_RANDOM)):
        return False
    text = str(value)
    if not text or REFERENCE.fullmatch(text):
        return False
    if _UNLESS_SHORT.search(words):
        return len(text) > _SHORT
    return bool(_ALWAYS.search(words) or _RANDOM.fullmatch(text))


def _words(name: str) -> str:
    """A name in any style, such as X-Api-Key or apiKey, in snake case."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower().rstrip("_0123456789")


def _without(pattern: re.Pattern[str], text: str, found: set[str]) -> str:
    pieces, end = [], 0
    for match in pattern.finditer(text):
        name = match.groupdict().get("name")
        if match.start("secret") >= end and (name is None or _is_secret(name, match["secret"])):
            found.add(match["secret"])
            pieces += [text[end : match.start("secret")], MASK]
            end = match.end("secret")
    return "".join([*pieces, text[end:]])
