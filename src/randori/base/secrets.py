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
_UNLESS_SHORT = re.compile(r"(token|secrets?|(^|_)(auth|bearer|sig|signature))$")
_NEVER = re.compile(r"(^|_)((bos|eos|pad|unk|sep|cls|mask|stop)_token|time_signature)$")
_PASSWORD = re.compile(r"(pass(word|wd|phrase)|(^|_)(pwd?|(db|user)_pass)|api_?key)$")
_HOLDER = re.compile(rf"{_ALWAYS.pattern}|(^|_)(secrets|auth)$")
_IF_RANDOM = re.compile(r"(^|_)key$")
_SHORT = 3  # Characters, as in a board game's token="X".
_MIN_KEY = 100_000  # A smaller number is a count or a reward, as in n_cookies=5.
# A phrase, such as camera_0_rgb_image, is not random.
_WORD = r"([A-Z]?[a-z]{1,15}\d{0,2}|\d{1,4})"
_NO_PHRASE = rf"(?!({_WORD}([_./-]{_WORD}){{1,15}}|[a-z]{{1,15}}([A-Z][a-z]{{2,15}})+)(?![\w-]))"
_RANDOM = re.compile(rf"{_NO_PHRASE}(?=.*[\dA-Z])(?=.*[A-Za-z])\S{{12,}}")
_FLAG = re.compile(r"--?[A-Za-z][\w-]*")

# In each, the group `secret` is what to mask.
_IN_TEXT = [
    re.compile(pattern)
    for pattern in (
        r"://[^\s:/@]{0,256}:(?!\d+[/?#])(?P<secret>[^\s'\"]{1,1024})@",  # A URL's password.
        rf"://{_NO_PHRASE}(?P<secret>[^\s:/@]{{16,1024}})@",  # A token as its user.
        r"\b(Bearer|Authorization: Basic) (?P<secret>[\w.~+/=-]{8,})",
        rf"\b{_NO_PHRASE}(?P<secret>(sk|xox[abp]|glpat)-[\w-]{{16,}})",
        rf"\b{_NO_PHRASE}(?P<secret>(gh[opsu]|github_pat|hf|sk_live)_\w{{20,}})",
        r"\b(?P<secret>AKIA[0-9A-Z]{16}|AIza[\w-]{35}|eyJ[\w-]{8,}\.eyJ[\w.-]{8,})",
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?P<secret>[^-]+)",
    )
]
# A name and its value, as in a query, a connection string, a header, JSON or a command line.
_ASSIGNMENT = re.compile(
    r"(?<![\w-])(?P<name>(?P<flag>--)?[\w-]{1,64})(=| = |: |['\"]: ?(?=['\"])|(?(flag) (?!-)|(?!)))"
    r"(?=(?P<quote>['\"])?"
    r"(?P<secret>(?(quote)[^'\"]{1,4096}|(\{[^}]{1,4096}\}|[^\s&;,'\")]{1,4096}))))"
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
        outer = name if _HOLDER.search(_words(name)) else None
        return {
            key: _replaced(each, outer or _inner_name(name, key), found)
            for key, each in value.items()
        }
    if type(value) in (list, tuple):
        if len(value) == 2 and isinstance(value[0], str) and _ALWAYS.search(_words(value[0])):
            return type(value)([value[0], _replaced(value[1], value[0], found)])  # A header.
        names = [name, *(each if _is_flag(each) else name for each in value)]
        return type(value)(
            _replaced(each, name if _is_flag(each) else own, found)
            for each, own in zip(value, names, strict=False)
        )
    if isinstance(value, bool) or not isinstance(value, str | bytes | int):
        return value
    if _is_secret(name, value):
        found.add(str(value))
        return MASK
    if isinstance(value, str):
        for pattern in (*_IN_TEXT, _ASSIGNMENT):
            value = _without(pattern, value, found)
    return value


def _inner_name(name: str, key: object) -> str:
    return name if key == "value" else str(key)


def _is_secret(name: str, value: str | bytes | int) -> bool:
    words = re.sub(r"_(prod|production|staging|dev|test|live|value)$", "", _words(name))
    if not any(kind.search(words) for kind in (_ALWAYS, _UNLESS_SHORT, _IF_RANDOM)):
        return False
    text = str(value)
    if not text or REFERENCE.fullmatch(text) or _NEVER.search(words):
        return False
    if isinstance(value, int) and value < _MIN_KEY:
        return bool(_PASSWORD.search(words))
    if _UNLESS_SHORT.search(words):
        return len(text) > _SHORT
    return bool(_ALWAYS.search(words) or _RANDOM.fullmatch(text))


def _is_flag(value: Any) -> bool:
    return isinstance(value, str) and _FLAG.fullmatch(value) is not None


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
