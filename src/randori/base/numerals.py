"""Numbers whose point or comma may mark either decimals or thousands."""

import re

ADVICE = "Write it with no mark for thousands, and with no decimals if it is whole"


class AmbiguousFloat(float):
    """A number typed like 100.000, which is 100 in some countries and 100000 in others.

    It is an ordinary float where decimals are expected, and is refused as a whole number.
    """


def is_ambiguous(value: object) -> bool:
    """Whether `value` was typed as a whole number with a mark that may group thousands."""
    if isinstance(value, str):
        return re.fullmatch(r"[-+]?[1-9][0-9]{0,2}([.,][0-9]{3})+", value.strip()) is not None
    return isinstance(value, AmbiguousFloat)


def read_float(text: str) -> float:
    """The `parse_float` for whatever people type."""
    number = float(text)
    return AmbiguousFloat(number) if is_ambiguous(text) and number.is_integer() else number
