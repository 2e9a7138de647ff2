"""The ensemble as an environment, and rollouts in it with an adapted policy for each member.

The learner imagines in its own process. Each rollout needs the weights that the last one gave, so
workers would cost a round trip for each, while here all members are one batched product.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from torch import Tensor

from randori.agents.policy import InferenceRequest, InferenceResult, Policy
from randori.agents.policy_agent import PolicyAgent
from randori.algorithms.mbmpo.dynamics import Ensemble
from randori.algorithms.mbmpo.real_steps import RewardAndDoneFns, Segments, step_type
from randori.base.types import Array, State
from randori.buffers.rollout import Rollout, RolloutWriter
from randori.collect.actor import Context, PolicyActor
from randori.envs.env import Env, EnvSpec, SeatGroup, Step
from randori.maths.sampling import uniforms
from randori.nets.network import Inputs, Network

Weights: TypeAlias = dict[str, Tensor]  # By the names of a network's parameters.


class ImaginedEnv(Env):
    """An environment whose copies are stepped by the `members` of an ensemble, in equal blocks.

    An episode begins at one of the real observations `starts`. It is truncated after `horizon`
    steps, or as soon as it escapes from the range that the models are trusted in.
    """

    def __init__(
        self,
        group: SeatGroup,
        ensemble: Ensemble,
        members: Sequence[int],
        copies_per_member: int,
        starts: Array,
        horizon: int,
        user_fns: RewardAndDoneFns,
    ) -> None:
        self.layout, self.copies = EnvSpec((group,)), len(members) * copies_per_member
        self.first_observations: Array | None = None  # [copy, ...] for a reset, or else random.
        self.steps = self.escapes = 0  # So far.
        self._ensemble = ensemble
        self._weights = ensemble.weights.detach()[list(members)]
        self._starts, self._horizon, self._user_fns = starts, horizon, user_fns
        self._step = Step.allocate(self.layout, self.copies)
        self._transitions = np.zeros(self.copies, step_type(group))
        self._lengths = np.zeros(self.copies, np.int64)
        self._rng_states = np.zeros(self.copies, np.uint64)

    def sample_starts(self, generator: np.random.Generator) -> Array:
        """A random real observation for each copy."""
        return self._starts[generator.integers(len(self._starts), size=self.copies)]

    def reset(self, seeds: Array) -> Step:
        self._rng_states[:] = seeds
        self._step.clear_outcome()
        self._restart(np.ones(self.copies, bool))
        if self.first_observations is not None:
            self._step.observations[0][:, 0] = self.first_observations
        return self._step

    def step(self, actions: Sequence[Array]) -> Step:
        step, transitions = self._step, self._transitions
        transitions["observation"] = step.observations[0][:, 0]
        transitions["action"] = actions[0][:, 0]
        escaped = self._ensemble.predict(self._weights, transitions, self._rng_states)
        self._user_fns.apply(transitions, self._ensemble.max_reward)
        self._lengths += 1
        self.steps += self.copies
        self.escapes += int(escaped.sum())
        step.rewards[:, 0] = transitions["reward"]
        step.terminated[:, 0] = transitions["terminated"]
        timed_out = self._lengths >= self._horizon
        step.truncated[:, 0] = (escaped | timed_out) & ~transitions["terminated"]
        step.finished[:] = step.terminated[:, 0] | step.truncated[:, 0]
        step.observations[0][:, 0] = step.final_observations[0][:, 0] = transitions["next"]
        self._restart(step.finished)
        return step

    def _restart(self, copies: Array) -> None:
        draws = uniforms(self._rng_states, 1)[copies, 0]  # All draw, so that none affects another.
        chosen = (draws * len(self._starts)).astype(np.int64)
        self._step.observations[0][copies, 0] = self._starts[chosen]
        self._lengths[copies] = 0


class TaskSampler:
    """A sampler of rollouts in `env`, where a task is one member and has one of `networks`.

    It is an ordinary `PolicyActor`, whose networks read observations as `agent` does. A rollout has
    `horizon` rows for each copy, in order.
    """

    def __init__(
        self, env: ImaginedEnv, agent: PolicyAgent, networks: Sequence[Network], horizon: int
    ) -> None:
        self.env, self._networks, self._horizon = env, networks, horizon
        policies = [_AdaptedPolicies(agent, networks)]
        writer = RolloutWriter(env, horizon, policies, has_teacher=False)
        self._actor = PolicyActor(env, env.layout, policies, writer, horizon, Context())

    def rollout_from(self, weights: Sequence[Weights], starts: Array, seed: int) -> Rollout:
        """A rollout from `starts` [copy, ...], in which each task has its own `weights`."""
        for network, own in zip(self._networks, weights, strict=True):
            for name, values in own.items():
                network.get_parameter(name).detach().copy_(values.detach())
        self.env.first_observations = starts
        self._actor.start(seed)
        rollout: Rollout = self._actor.collect().experience
        return rollout

    def returns(self, rollout: Rollout, limits: Array | None = None) -> Array:
        """The return [task, copy] of each copy's first episode, in at most `limits` [copy] steps.

        Later ones are left out, because only the short ones among them are whole.
        """
        shape = len(self._networks), -1, self._horizon
        ends = (rollout.terminated | rollout.cut).reshape(shape)
        counted = ends.cumsum(axis=2) - ends == 0
        if limits is not None:
            counted &= np.arange(self._horizon) < limits[:, None]
        return np.asarray((rollout.rewards.reshape(shape) * counted).sum(axis=2))

    def compare_returns(self, weights: Weights, real: Segments, seed: int) -> tuple[float, float]:
        """The mean imagined return from the starts of some `real` segments, and their real one."""
        tasks = len(self._networks)
        generator = np.random.default_rng(seed)
        chosen = np.resize(generator.permutation(len(real.limits)), self.env.copies // tasks)
        rollout = self.rollout_from([weights] * tasks, real.starts[np.tile(chosen, tasks)], seed)
        imagined = self.returns(rollout, real.limits[chosen])
        shares = 1 / np.bincount(chosen)[chosen]  # Some may have been imagined more often.
        means = np.average([imagined.mean(axis=0), real.returns[chosen]], axis=1, weights=shares)
        return float(means[0]), float(means[1])


class _AdaptedPolicies(Policy):
    """A policy that shares a turn's rows evenly, in order, among `networks`."""

    def __init__(self, agent: PolicyAgent, networks: Sequence[Network]) -> None:
        super().__init__(agent.group, agent.design)
        self._agent, self._networks = agent, networks
        self._set_memory_size(0)

    def draw(self, question: InferenceRequest) -> InferenceResult:
        features = self._agent.inputs(
            question.preprocessed_obs, question.memory, question.seats
        ).features
        rows_per_task = len(features) // len(self._networks)
        results = []
        for task, network in enumerate(self._networks):
            rows = slice(task * rows_per_task, (task + 1) * rows_per_task)
            outputs, _ = network.infer_policy(Inputs(features[rows], (), question.memory[rows]))
            results.append(network.head.sample(outputs, None, question.streams[rows], greedy=False))
        samples, log_probs = map(np.concatenate, zip(*results, strict=True))
        return InferenceResult(samples, log_probs, question.memory, question.memory)

    def restore(self, state: State) -> None:
        raise TypeError("Adapted policies take their weights from `TaskSampler.rollout_from`.")
