"""What has been learned of the environment: the real steps, and the models that fit them.

Finds the real steps that the models must not be fitted to as they stand.
"""

import logging
import math

import numpy as np
import torch

from randori.agents.codecs import ObservationCodec
from randori.algorithms.mbmpo.dynamics import Ensemble, fit, held_out
from randori.algorithms.mbmpo.imagined import ImaginedEnv
from randori.algorithms.mbmpo.real_steps import RewardAndDoneFns, step_type
from randori.algorithms.mbmpo.settings import MBMPOSettings
from randori.base.settings import iteration_steps
from randori.base.types import Array, State
from randori.buffers.replay import Episodes, ReplayBuffer, require_capacity
from randori.envs.env import SeatGroup
from randori.learning.outliers import OBSERVATIONS, REWARDS, OutlierGuard, Where, near_step
from randori.maths.rng import Purpose, derive

# A model must learn even rare states, so every recurrence counts.
_OBSERVATIONS = OBSERVATIONS._replace(min_share=0)
# A reward stays in every later fit, where its error is squared.
_REWARDS = REWARDS._replace(margin=1)


class StepFilter:
    """Steps are as in `real.step_type`. The replay keeps them as they were played, and they are
    judged each time that they are read. So an outlier that proves real is learned after all.
    """

    def __init__(self, group: SeatGroup) -> None:
        self._codec = ObservationCodec(group.observations, normalise=True)
        self.guard = OutlierGuard(seats=1)

    def update(self, steps: Array, where: Where) -> None:
        """Take note of new `steps`, and report any outliers. Call this first."""
        self.guard.clip_rewards(steps["reward"], where, _REWARDS)
        if self._codec.normalise:
            values = self._codec.box_values(steps["observation"])
            self.guard.clip("observation", values, _OBSERVATIONS, where, self._codec.place_of)

    def are_ordinary(self, observations: Array) -> Array:
        """[row] true where an observation has no outlier."""
        if not self._codec.normalise:
            return np.ones(len(observations), bool)
        outliers = self.guard.filters["observation"].find(self._codec.box_values(observations))
        return np.asarray(~outliers.any(axis=1))

    def are_usable(self, steps: Array) -> Array:
        """[row] true where a step has ordinary observations, but for a termination's last."""
        usable = self.are_ordinary(steps["observation"])
        usable &= steps["terminated"] | self.are_ordinary(steps["next"])
        return usable

    def rewards(self, steps: Array) -> Array:
        """[row] the rewards, with outliers clipped."""
        return self.guard.filters["reward"].clip(steps["reward"][:, None])[:, 0]


_MAX_STUDIED = 20_000_000  # Numbers in the steps of one fit. Of more, it takes a sample.
_CHECKED_AT_ONCE = 4096

log = logging.getLogger(__name__)


class DynamicsTrainer:
    """Call `retune` first."""

    def __init__(
        self, group: SeatGroup, settings: MBMPOSettings, seed: int, device: torch.device
    ) -> None:
        self._group, self._seed = group, seed
        self.ensemble = Ensemble(group, settings.ensemble, settings.model_hidden, device)
        generator = np.random.default_rng(derive(seed, Purpose.NETWORK, 1))
        for member in range(settings.ensemble):
            self.ensemble.initialise(member, generator)
        self._replay = ReplayBuffer(step_type(group), math.inf, settings.replay_megabytes)
        self.filter = StepFilter(group)
        self.sound: list[int] = []  # The members that have been fitted, and did not diverge.
        self._task_from = 0  # The number of the present task's first step.

    @property
    def steps(self) -> int:
        """How many real steps it can be fitted to."""
        return self._replay.end - self._first

    @property
    def ready(self) -> bool:
        """Whether those are enough."""
        return self.steps >= self._settings.replay_fill

    def retune(self, settings: MBMPOSettings) -> None:
        """Go on with `settings`, or raise `UsageError`."""
        needed = max(settings.replay_fill, iteration_steps(settings))
        require_capacity(self._replay.rows.dtype, settings.replay_megabytes, needed, "rollout")
        self._rules, self._settings = RewardAndDoneFns(self._group, settings), settings

    def begin_task(self) -> None:
        """Set the steps so far aside. They are costly, so stay in the replay."""
        if self.steps and not self._settings.earlier_tasks:
            log.warning(
                "The task has changed, so the models leave its %s earlier real steps aside. If "
                "dynamics and rewards are as they were, set `earlier_tasks=true`.",
                f"{self.steps:,}",
            )
        elif self._replay.end > self._task_from:  # The setting may be from an earlier change.
            log.warning(
                "The task has changed, and with `earlier_tasks` the models are still fitted to the "
                "earlier real steps. If dynamics or rewards differ, set `earlier_tasks=false`."
            )
        self._task_from = self._replay.end

    def add(self, steps: Array, generator: np.random.Generator) -> None:
        """Keep real `steps`."""
        self.filter.update(steps, near_step(self._replay.end))
        self._replay = self._replay.within(math.inf, self._settings.replay_megabytes)
        ones = np.ones(len(steps), np.int64)
        self._replay.add(Episodes(steps, ones, ones), generator)

    def check_rules(self) -> None:
        """Raise `UsageError` unless the user's functions agree with this task's real steps."""
        replay = self._replay
        firsts = range(max(self._task_from, replay.first), replay.end, _CHECKED_AT_ONCE)
        for first in firsts if self._rules else ():
            numbers = np.arange(first, min(first + _CHECKED_AT_ONCE, replay.end))
            steps = replay.read(numbers)
            ordinary = self.filter.rewards(steps) == steps["reward"]
            self._rules.check(steps[ordinary & self.filter.are_usable(steps)])

    def reconfigure(self, generator: np.random.Generator) -> State:
        """Fit the members to the real steps, and return each one's metrics by its number."""
        settings, replay, ensemble = self._settings, self._replay, self.ensemble
        rows, most = np.arange(self.steps), _MAX_STUDIED // ensemble.mlp.sizes[0]
        if len(rows) > most:
            rows = generator.choice(rows, most, replace=False)
        steps = replay.read(self._first + rows)
        usable = self.filter.are_usable(steps)
        if usable.any():
            rows, steps = rows[usable], steps[usable]
        steps["reward"] = self.filter.rewards(steps)
        edges = self._first, replay.end
        held = held_out(self._seed, settings.ensemble, *edges, settings.validation_share)[:, rows]
        examples = ensemble.study(steps)
        found = fit(ensemble, examples, held, settings, generator)
        self.sound = np.flatnonzero(~found.diverged).tolist()
        if lost := np.flatnonzero(found.diverged).tolist():
            log.warning(
                "Models %s diverged, so the policy does not learn from them in this iteration. "
                "They start afresh in the next. If this goes on, lower `model_lr`.",
                lost,
            )
        for member in lost:
            ensemble.initialise(member, generator)
        return {
            str(member): {
                "validation_error": None if diverged else error,
                "updates": updates,
                "diverged": diverged,
            }
            for member, (error, updates, diverged) in enumerate(
                zip(*(each.tolist() for each in found), strict=True)
            )
        }

    def imagine(self) -> ImaginedEnv:
        """The sound members as an environment."""
        settings, rows = self._settings, self._replay.rows
        places = np.arange(self._first, self._replay.end) % len(rows)
        if (ordinary := self.filter.are_ordinary(rows["observation"][places])).any():
            places = places[ordinary]
        if settings.start_from == "first" and (firsts := rows["first"][places]).any():
            places = places[firsts]
        starts = rows["observation"][places]
        manner = settings.imagined_envs, starts, settings.horizon, self._rules
        return ImaginedEnv(self._group, self.ensemble, self.sound, *manner)

    def state(self) -> State:
        """All but the ensemble, which goes with the agent."""
        return {
            "replay": self._replay.state(),
            "sound": [*self.sound],
            "task": self._task_from,
            "outliers": self.filter.guard.state(),
        }

    def restore(self, aid: State | None, state: State) -> None:
        """Continue from `state`, with the ensemble in an agent's `aid` if it has one that fits."""
        if aid is not None and self.ensemble.fits(aid):
            self.ensemble.restore(aid)
        self._replay = ReplayBuffer(
            self._replay.rows.dtype, math.inf, self._settings.replay_megabytes
        )
        self._replay.restore(state["replay"])
        self.sound, self._task_from = list(state["sound"]), state["task"]
        self.filter.guard.restore(state.get("outliers"))
        if "outliers" not in state:
            held = self._replay.read(np.arange(self._replay.first, self._replay.end))
            self.filter.update(held, lambda row: f"near step {self._replay.first + row:,}")

    @property
    def _first(self) -> int:
        return max(self._replay.first, 0 if self._settings.earlier_tasks else self._task_from)
