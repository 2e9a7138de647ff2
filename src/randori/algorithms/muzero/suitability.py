"""Which environments a search can be trained on, and what they offer it."""

import numpy as np

from randori.algorithms.muzero.unrolls import Symmetries
from randori.base.errors import BrokenEnvError, UsageError
from randori.envs.positions import rules_of
from randori.envs.shape import Env, Group, Layout, Symmetric, copywise_snapshot
from randori.players.guide import Guide
from randori.players.models import no_rules

_MOST_SEATS = 16


def vet(env: Env, learns_rules: bool) -> None:
    """Raise `UsageError` if `env` is known not to suit."""
    rules = rules_of(env)
    if rules is not None and rules.simultaneous:
        raise at_once()
    if env.layout.hidden:
        raise UsageError(
            "This game hides information, and a search would plan as if the other seats saw what "
            "it sees. Use `ppo`, which learns to mix its actions."
        )
    if not learns_rules and rules is None and copywise_snapshot(env) is None:
        raise no_rules()


def only_group(layout: Layout) -> Group:
    """The group that holds every seat."""
    if len(layout.groups) > 1 or layout.groups[0].seats != tuple(range(layout.seats)):
        raise UsageError("A search needs every seat to have the same spaces. Use `ppo`.")
    if layout.seats > _MOST_SEATS:
        raise UsageError(f"A search takes {_MOST_SEATS} seats at most. Use `ppo`.")
    return layout.groups[0]


def at_once() -> UsageError:
    """The error for simultaneous moves."""
    return UsageError(
        "Seats move at once in this game, and a search needs them in turn. Use `ppo`."
    )


def symmetries_of(env: Env, guide: Guide) -> Symmetries | None:
    """The environment's symmetries, with the identity, if it has any."""
    if not isinstance(env, Symmetric) or not (listed := env.symmetries()):
        return None
    form, design = guide.group.observations, guide.design
    if design.image_size or design.greyscale:  # They are for the images as the game draws them.
        return None
    sizes = 0 if form.nested else form.leaves[0].size, guide.moves.count
    for each in listed:
        for order, size in zip(each, sizes, strict=True):
            if not (size and np.array_equal(np.sort(order), np.arange(size))):
                raise BrokenEnvError(
                    f"A symmetry must list each of the {sizes[0]} entries of one flat observation "
                    f"once, and each of the {sizes[1]} actions once."
                )
    both = np.unique([np.concatenate(each) for each in [*listed, [*map(np.arange, sizes)]]], axis=0)
    return both[:, : sizes[0]].astype(np.intp), both[:, sizes[0] :].astype(np.intp)
