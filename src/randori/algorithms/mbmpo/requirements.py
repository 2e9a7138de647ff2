"""Which environments can be modelled, and at what size."""

from randori.agents.policy import Policy
from randori.algorithms.mbmpo.settings import MBMPOSettings
from randori.base.errors import UsageError
from randori.envs.env import EnvSpec, SeatGroup

_MAX_NUMBERS = 2048  # In an observation and an action, with a one-hot code for each choice.
_MAX_HELD = 30_000_000  # Numbers in one round's rollouts, or in one gradient step of the models.


def require_supported(layout: EnvSpec) -> SeatGroup:
    """The group of the only seat, or `UsageError` if the environment does not suit."""
    whole = layout.whole or layout
    group = whole.groups[0]
    if whole.seats > 1:
        raise UsageError(
            f"`mbmpo` models one agent, and this environment has {whole.seats} seats. Use `ppo`."
        )
    for leaf in (leaf for leaf in group.observations.leaves if leaf.image):
        raise UsageError(
            f"`mbmpo` cannot model pixels, and the observation{leaf.place} is an image. Give it "
            "the state as numbers, or use `ppo` or `muzero`."
        )
    if group.masked:
        raise UsageError(
            "`mbmpo` cannot imagine which actions are legal, and this environment has masks. Use "
            "`ppo` or `muzero`."
        )
    numbers = sum(leaf.width for leaf in (*group.observations.leaves, *group.actions.leaves))
    if numbers > _MAX_NUMBERS:
        raise UsageError(
            f"An observation and an action make {numbers:,} numbers, and `mbmpo` can model "
            f"{_MAX_NUMBERS:,}. If they are pixels, give it the state instead, or use `ppo`."
        )
    return group


def require_room(agent: Policy, settings: MBMPOSettings) -> None:
    """Refuse `settings` under which too much would be held at once."""
    numbers, members = agent.observations.features + agent.head.size, settings.ensemble
    rows = members * settings.imagined_envs * settings.horizon * (settings.inner_steps + 1)
    model_rows = members * settings.model_minibatch
    for held, names in (
        (rows * (numbers + sum(settings.hidden)), "`imagined_envs`, `horizon`, `inner_steps`"),
        (model_rows * (numbers + sum(settings.model_hidden)), "`model_minibatch`"),
        (settings.envs * settings.rollout * numbers, "`envs`, `rollout`"),
    ):
        if held > _MAX_HELD:
            raise UsageError(
                f"These settings would hold {held:,} numbers at once, and the limit is "
                f"{_MAX_HELD:,}. Lower {names} or `ensemble`."
            )
