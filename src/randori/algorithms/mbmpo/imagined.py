"""Plays every task at once, each with its own adaptation of the policy.

The ensemble as an environment.
"""

from collections.abc import Sequence

import numpy as np

from randori.agents.policy import InferenceRequest, InferenceResult, Policy
from randori.agents.policy_agent import PolicyAgent
from randori.algorithms.mbmpo.dynamics import Ensemble
from randori.algorithms.mbmpo.meta_gradient import Weights
from randori.algorithms.mbmpo.real_steps import RewardAndDoneFns, Segments, step_type
from randori.base.types import Array, State
from randori.buffers.rollout import Rollout, RolloutWriter
from randori.collect.actor import Context, PolicyActor
from randori.envs.env import Env, EnvSpec, SeatGroup, Step
from randori.maths.sampling import uniforms
from randori.nets.network import Inputs, Network


class ImaginedEnv(Env):
    """`each` copies of one of `members`, then as many of the next, and so on.

    An episode begins at one of the real observations `starts`. It is truncated after `horizon`
    steps, or as soon as it escapes from the region that the models know.
    """

    def __init__(
        self,
        group: SeatGroup,
        ensemble: Ensemble,
        members: Sequence[int],
        each: int,
        starts: Array,
        horizon: int,
        rules: RewardAndDoneFns,
    ) -> None:
        self.layout, self.copies = EnvSpec((group,)), len(members) * each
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
        self._rules.apply(latest, self._ensemble.max_reward)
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


class Tasks:
    """An ordinary actor in `env`, with one of `networks` for each of its members.

    They read observations as `agent` does. A rollout has `horizon` rows for each copy, in order.
    """

    def __init__(
        self, env: ImaginedEnv, agent: PolicyAgent, networks: Sequence[Network], horizon: int
    ) -> None:
        self.env, self._networks, self._horizon = env, networks, horizon
        policies = [_Adaptations(agent, networks)]
        writer = RolloutWriter(env, horizon, policies, has_teacher=False)
        self._actor = PolicyActor(env, env.layout, policies, writer, horizon, Context())

    def play(self, weights: Sequence[Weights], starts: Array, seed: int) -> Rollout:
        """A rollout from `starts` [copy, ...], in which each task has its own `weights`."""
        for network, own in zip(self._networks, weights, strict=True):
            for name, values in own.items():
                network.get_parameter(name).detach().copy_(values.detach())
        self.env.opening = starts
        self._actor.start(seed)
        rollout: Rollout = self._actor.collect().experience
        return rollout

    def returns(self, rollout: Rollout, limits: Array | None = None) -> Array:
        """[task, copy] the return of each copy's first episode, in at most `limits` [copy] steps.

        Later ones are left out, because only the short ones among them are whole.
        """
        shape = len(self._networks), -1, self._horizon
        ends = (rollout.terminated | rollout.cut).reshape(shape)
        counted = ends.cumsum(axis=2) - ends == 0
        if limits is not None:
            counted &= np.arange(self._horizon) < limits[:, None]
        return np.asarray((rollout.rewards.reshape(shape) * counted).sum(axis=2))

    def replay(self, weights: Weights, real: Segments, seed: int) -> tuple[float, float]:
        """The mean return that is imagined for some of the `real` stretches, and their own."""
        tasks, generator = len(self._networks), np.random.default_rng(seed)
        chosen = np.resize(generator.permutation(len(real.limits)), self.env.copies // tasks)
        rollout = self.play([weights] * tasks, real.starts[np.tile(chosen, tasks)], seed)
        imagined = self.returns(rollout, real.limits[chosen])
        shares = 1 / np.bincount(chosen)[chosen]  # Some may have been imagined more often.
        means = np.average([imagined.mean(axis=0), real.returns[chosen]], axis=1, weights=shares)
        return float(means[0]), float(means[1])


class _Adaptations(Policy):
    """Shares a turn's rows evenly, in order, among `networks`."""

    def __init__(self, agent: PolicyAgent, networks: Sequence[Network]) -> None:
        super().__init__(agent.group, agent.design)
        self._agent, self._networks = agent, networks
        self._remember(0)

    def draw(self, question: InferenceRequest) -> InferenceResult:
        numbers = self._agent.inputs(question.views, question.memory, question.seats).numbers
        each, drawn = len(numbers) // len(self._networks), []
        for task, network in enumerate(self._networks):
            rows = slice(task * each, (task + 1) * each)
            outputs, _ = network.infer_policy(Inputs(numbers[rows], (), question.memory[rows]))
            drawn.append(network.head.sample(outputs, None, question.streams[rows], greedy=False))
        samples, log_probs = map(np.concatenate, zip(*drawn, strict=True))
        return InferenceResult(samples, log_probs, question.memory, question.memory)

    def restore(self, state: State) -> None:
        raise TypeError("Adaptations take their weights from `Tasks.play`.")
