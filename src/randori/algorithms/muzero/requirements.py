"""Which environments a search can be trained on, and what they offer it."""

from randori.agents.muzero_model import MuZeroModel
from randori.agents.search_models import no_rules
from randori.base.errors import UsageError
from randori.envs.env import Env, EnvSpec, SeatGroup, copywise_snapshot, unsaid_information
from randori.envs.game_state import rules_of
from randori.envs.symmetries import Symmetries, symmetries_of
from randori.maths.rng import spawn

_MAX_SEATS = 16


def require_supported(env: Env, learns_rules: bool, perfect_information: bool | None) -> None:
    """Raise `UsageError` if `env` is known not to suit. `perfect_information` is the setting."""
    rules = rules_of(env)
    if rules is not None and rules.simultaneous:
        raise at_once()
    if env.layout.hidden or perfect_information is False:
        raise UsageError(
            "This game hides information, and a search would plan as if the other seats saw what "
            "it sees. Use `ppo`, which learns to mix its actions."
        )
    if not learns_rules and rules is None and copywise_snapshot(env) is None:
        raise no_rules()
    if not learns_rules and rules is not None:
        rules.vet()
    if env.layout.hidden is None and perfect_information is None:
        if (env.reset(spawn(0, env.copies)).acting.sum(axis=1) > 1).any():  # No answer would help.
            raise at_once()
        raise unsaid_information(
            "If so, give --set perfect_information=true. If any seat has a secret, such as a hand "
            "of cards, use `ppo`."
        )


def only_group(layout: EnvSpec) -> SeatGroup:
    """The group that holds every seat."""
    if len(layout.groups) > 1 or layout.groups[0].seats != tuple(range(layout.seats)):
        raise UsageError("A search needs every seat to have the same spaces. Use `ppo`.")
    if layout.seats > _MAX_SEATS:
        raise UsageError(f"A search takes {_MAX_SEATS} seats at most. Use `ppo`.")
    return layout.groups[0]


def at_once() -> UsageError:
    """The error for simultaneous moves."""
    return UsageError(
        "Seats move at once in this game, and a search needs them in turn. Use `ppo`."
    )


def symmetries_for(env: Env, guide: MuZeroModel) -> Symmetries | None:
    """The environment's symmetries, with the identity, if `guide` can use any."""
    if guide.design.image_size or guide.design.greyscale:  # They are for the images as drawn.
        return None
    return symmetries_of(env, guide.group.observations, guide.moves.count)
