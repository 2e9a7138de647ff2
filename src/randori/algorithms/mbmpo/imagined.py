"""The ensemble as an environment."""

from collections.abc import Sequence

import numpy as np

from randori.algorithms.mbmpo.models import Ensemble
from randori.algorithms.mbmpo.real import step_type
from randori.algorithms.mbmpo.rules import Rules
from randori.base.types import Array
from randori.envs.shape import Env, Group, Layout, Step
from randori.maths.sampling import uniforms


class ImaginedEnv(Env):
    """`each` copies of one of `members`, then as many of the next, and so on.

    An episode begins at one of the real observations `starts`. It is truncated after `horizon`
    steps, or as soon as it escapes from the region that the models know.
    """

    def __init__(
        self,
        group: Group,
        ensemble: Ensemble,
        members: Sequence[int],
        each: int,
        starts: Array,
        horizon: int,
        rules: Rules,
    ) -> None:
        self.layout, self.copies = Layout((group,)), len(members) * each
        self.opening: Array | None = None  # [copy, ...] for a reset to begin at, if not by chance.
        self.steps = self.escapes = 0  # So far.
        self._ensemble, self._weights = ensemble, ensemble.weights.detach()[list(members)]
        self._starts, self._horizon, self._rules = starts, horizon, rules
        self._step = Step.allocate(self.layout, self.copies)
        self._latest = np.zeros(self.copies, step_type(group))
        self._ages = np.zeros(self.copies, np.int64)
        self._streams = np.zeros(self.copies, np.uint64)

    def draw_starts(self, generator: np.random.Generator) -> Array:
        """An `opening`."""
        return self._starts[generator.integers(len(self._starts), size=self.copies)]

    def reset(self, seeds: Array) -> Step:
        self._streams[:] = seeds
        self._step.clear_outcome()
        self._restart(np.ones(self.copies, bool))
        if self.opening is not None:
            self._step.observations[0][:, 0] = self.opening
        return self._step

    def step(self, actions: Sequence[Array]) -> Step:
        step, latest = self._step, self._latest
        latest["observation"], latest["action"] = step.observations[0][:, 0], actions[0][:, 0]
        escaped = self._ensemble.predict(self._weights, latest, self._streams)
        self._rules.apply(latest, self._ensemble.most_reward)
        self._ages += 1
        self.steps, self.escapes = self.steps + self.copies, self.escapes + int(escaped.sum())
        step.rewards[:, 0], step.terminated[:, 0] = latest["reward"], latest["terminated"]
        step.truncated[:, 0] = (escaped | (self._ages >= self._horizon)) & ~latest["terminated"]
        step.finished[:] = step.terminated[:, 0] | step.truncated[:, 0]
        step.observations[0][:, 0] = step.final_observations[0][:, 0] = latest["next"]
        self._restart(step.finished)
        return step

    def _restart(self, copies: Array) -> None:
        draws = uniforms(self._streams, 1)[copies, 0]  # All draw, so that none affects another.
        chosen = (draws * len(self._starts)).astype(np.int64)
        self._step.observations[0][copies, 0], self._ages[copies] = self._starts[chosen], 0
