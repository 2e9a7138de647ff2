"""The conditions under which a setting has an effect."""

from collections.abc import Callable
from typing import Any, NamedTuple


class RunFacts(NamedTuple):
    """The facts about a run, other than its settings, that conditions depend on."""

    workers: int
    tracked: bool
    served: bool  # Whether a server's clients play, and no environment is stepped.
    from_data: bool
    has_metrics: bool  # Whether the user gave a metrics function.
    has_images: bool
    has_continuous_actions: bool
    has_eval_opponent: bool  # Whether there is a game in which to play one.
    has_opponent: bool = False  # Whether it trains against any player but itself.
    resets: bool = False  # Whether this is a league's lineage that may be reset.


class Condition(NamedTuple):
    """A rule that the settings `names` have an effect only if `holds(settings, run_facts)`."""

    names: tuple[str, ...]
    needs: str  # What makes it hold, in words that follow "It needs". Blank if it always does.
    holds: Callable[[Any, RunFacts], object]


def condition(names: str, needs: str, holds: Callable[[Any, RunFacts], object]) -> Condition:
    """A `Condition` on the settings in `names`, which are separated by spaces."""
    return Condition(tuple(names.split()), needs, holds)


IMAGES = condition("image_size greyscale", "images to observe", lambda _, run: run.has_images)
