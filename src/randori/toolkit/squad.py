"""Trains several policies side by side, each with a learner of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from randori.base.errors import UsageError
from randori.base.settings import Settings
from randori.base.types import State
from randori.envs.shape import Group, Layout
from randori.maths.streams import Purpose, derive
from randori.players import mixture, planner
from randori.players.lineups import sides
from randori.players.squad import joined, policies_in
from randori.toolkit.algorithm import Algorithm, Learner, Lesson
from randori.toolkit.policy_settings import PolicySettings

_MOST_POLICIES = 100


def policy_groups(layout: Layout, settings: PolicySettings) -> list[Group]:
    """The seats and spaces of each policy that is to be trained."""
    wanted = (
        np.ones(layout.seats, bool) if settings.seats is None else sides(layout, settings.seats)[0]
    )
    if settings.policies == "shared":
        groups = [group for group in layout.groups if wanted[list(group.seats)].any()]
    else:
        groups = [replace(layout.group_of(s), seats=(s,)) for s in np.flatnonzero(wanted).tolist()]
    if len(groups) > _MOST_POLICIES:
        raise UsageError(
            f"That makes {len(groups)} policies, and the limit is {_MOST_POLICIES}. Share them."
        )
    return groups


def build_learner(
    algorithm: Algorithm[Any, Any],
    layout: Layout,
    settings: Settings,
    seed: int,
    device: torch.device,
) -> Learner[Any]:
    """The algorithm's learner, or several as one if `settings` call for several policies."""
    if not isinstance(settings, PolicySettings):
        return algorithm.learner(layout, settings, seed, device)
    parts = [replace(layout, groups=(group,)) for group in policy_groups(layout, settings)]
    if len(parts) == 1:
        return algorithm.learner(parts[0], settings, seed, device)
    seeds = [derive(seed, Purpose.LEARNER, 1, number) for number in range(len(parts))]
    pairs = zip(parts, seeds, strict=True)
    return SquadLearner([algorithm.learner(part, settings, own, device) for part, own in pairs])


class SquadLearner:
    """Its experience is a tuple with an entry for each of `learners`."""

    def __init__(self, learners: Sequence[Learner[Any]]) -> None:
        self._learners = learners
        self._seats = [tuple(learner.weights()["seats"]) for learner in learners]

    @property
    def threads(self) -> int | None:
        wishes = {learner.threads for learner in self._learners}
        return wishes.pop() if len(wishes) == 1 else None

    def learn(self, experiences: Sequence[tuple[Any, ...]], steps: int) -> Lesson:
        shares = zip(self._learners, zip(*experiences, strict=True), strict=True)
        lessons = [learner.learn(own, steps) for learner, own in shares]
        gathered: dict[str, list[float]] = {}
        for name, value in (item for lesson in lessons for item in lesson.metrics.items()):
            gathered.setdefault(name, []).extend([] if value is None else [value])
        return Lesson(
            trained_steps=sum(lesson.trained_steps for lesson in lessons),
            updates=sum(lesson.updates for lesson in lessons),
            metrics={name: float(np.mean(v)) if v else None for name, v in gathered.items()},
            policies=dict(zip(self._seats, (lesson.metrics for lesson in lessons), strict=True)),
        )

    def retune(self, settings: Any) -> None:
        for learner in self._learners:
            learner.retune(settings)

    def weights(self) -> State:
        return joined([learner.weights() for learner in self._learners])

    def state(self) -> State:
        return {"learners": [learner.state() for learner in self._learners]}

    def restore(self, weights: State, state: State) -> None:
        saved = saved_policies(weights, self._seats)
        for learner, own, rest in zip(self._learners, saved, state["learners"], strict=True):
            learner.restore(own, rest)

    def summary(self) -> str:
        pairs = zip(self._seats, self._learners, strict=True)
        return "\n\n".join(f"Seats {list(seats)}:\n{learner.summary()}" for seats, learner in pairs)


def saved_policies(weights: State, wanted: Sequence[tuple[int, ...]]) -> list[State]:
    """The policies in `weights` that are for just the `wanted` seats."""
    if weights["kind"] == planner.KIND:
        raise UsageError("An agent that searches can start only a run of its own algorithm.")
    if weights["kind"] == mixture.KIND:
        raise UsageError("A mixture is several agents, so cannot start a run. Give one member.")
    saved = {tuple(policy["seats"]): policy for policy in policies_in(weights)}
    if not saved.keys() >= set(wanted):
        raise UsageError(
            f"The agent has policies for the seats {[*map(list, saved)]}, and this run needs them "
            f"for {[*map(list, wanted)]}. Use the game and the `policies` that it was trained with."
        )
    return [saved[seats] for seats in wanted]
