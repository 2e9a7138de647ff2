"""Plays every task at once, each with its own adaptation of the policy."""

from collections.abc import Sequence

import numpy as np

from randori.algorithms.mbmpo.imagined import ImaginedEnv
from randori.algorithms.mbmpo.objective import Weights
from randori.algorithms.mbmpo.real import Stretches
from randori.base.types import Array, State
from randori.experience.actor import Context, PolicyActor
from randori.experience.rollout import Rollout, RolloutScribe
from randori.nets.network import Inputs, Network
from randori.players.policy import Draw, Policy, Question
from randori.players.policy_agent import PolicyAgent


class Tasks:
    """An ordinary actor in `env`, with one of `networks` for each of its members.

    They read observations as `agent` does. A rollout has `horizon` rows for each copy, in order.
    """

    def __init__(
        self, env: ImaginedEnv, agent: PolicyAgent, networks: Sequence[Network], horizon: int
    ) -> None:
        self.env, self._networks, self._horizon = env, networks, horizon
        policies = [_Adaptations(agent, networks)]
        scribe = RolloutScribe(env, horizon, policies, taught=False)
        self._actor = PolicyActor(env, env.layout, policies, scribe, horizon, Context())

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

    def replay(self, weights: Weights, real: Stretches, seed: int) -> tuple[float, float]:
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

    def draw(self, question: Question) -> Draw:
        numbers = self._agent.inputs(question.views, question.memory, question.seats).numbers
        each, drawn = len(numbers) // len(self._networks), []
        for task, network in enumerate(self._networks):
            rows = slice(task * each, (task + 1) * each)
            outputs, _ = network.infer_policy(Inputs(numbers[rows], (), question.memory[rows]))
            drawn.append(network.head.sample(outputs, None, question.streams[rows], greedy=False))
        samples, log_probs = map(np.concatenate, zip(*drawn, strict=True))
        return Draw(samples, log_probs, question.memory, question.memory)

    def restore(self, state: State) -> None:
        raise TypeError("Adaptations take their weights from `Tasks.play`.")
