"""PPO's learner, in the order in which things happen."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from randori.algorithms.algorithm import Lesson
from randori.algorithms.ppo.fused_objective import FusedGradient
from randori.algorithms.ppo.objective import Batch, Objective, Terms, add_gradient
from randori.algorithms.ppo.settings import PPOSettings
from randori.base.errors import DivergedError, UsageError
from randori.base.types import State
from randori.envs.shape import Env, Layout
from randori.experience.actor import PolicyActor
from randori.experience.rollout import Rollout, require_room
from randori.experience.tally import Measure
from randori.maths.returns import generalised_advantages
from randori.maths.schedules import scheduled
from randori.maths.statistics import Moments, explained_variance, whiten
from randori.maths.streams import Purpose, derive
from randori.nets.adam import Adam
from randori.players.agent import Agent, Design


def make_agent(layout: Layout, settings: PPOSettings) -> Agent:
    """An agent for every seat of `layout`, with all its weights at zero."""
    if len(layout.groups) > 1:
        raise UsageError("PPO trains one policy for all seats, so they need the same spaces.")
    design = Design(
        settings.hidden,
        settings.activation,
        settings.shared_network,
        settings.normalise_observations,
    )
    agent = Agent(layout.groups[0], design)
    for mlp in agent.network.mlps:
        mlp.allow_fusing = settings.fused
    return agent


def make_actor(env: Env, settings: PPOSettings, measure: Measure | None) -> PolicyActor:
    """An actor that collects PPO's rollouts on the CPU."""
    require_room(env.layout.groups[0], max(settings.batch, env.copies * settings.rollout))
    return PolicyActor(env, make_agent(env.layout, settings), settings.rollout, measure)


class PPOLearner:
    """Improves one agent from rollouts."""

    def __init__(
        self, layout: Layout, settings: PPOSettings, seed: int, device: torch.device
    ) -> None:
        self.agent = make_agent(layout, settings)
        self._settings = settings
        self._network = network = self.agent.network
        network.initialise(derive(seed, Purpose.NETWORK), settings.initial_std)
        self._optimiser = Adam(network.to(device).parameters())
        self._generator = np.random.default_rng(derive(seed, Purpose.LEARNER))
        self._add_gradient: Callable[[Batch, Objective], Terms] = (
            FusedGradient(network) if network.fused else functools.partial(add_gradient, network)
        )
        self.threads = 1 if all(mlp.small for mlp in network.mlps) else None

    def learn(self, experiences: Sequence[Rollout], steps: int) -> Lesson:
        settings, rollout = self._settings, Rollout.join(experiences)
        if len(rollout) == 0:  # Every decision so far is waiting for its outcome.
            return Lesson(0, 0, {})
        # Observations must be read as they were when acting, so statistics move only after the
        # gradient steps. The very first policy ignores its input, and can have them at once.
        first = self.agent.observations.moments.count == 0
        if first:
            self.agent.observations.measure(rollout.observations)
        batch, explained = self._prepare(rollout)

        lr, clip, entropy_bonus = (
            scheduled(points, steps, settings.schedule_steps)
            for points in (settings.lr, settings.clip, settings.entropy_bonus)
        )
        goal = Objective(clip, entropy_bonus, settings.value_weight)
        terms: list[Terms] = []
        norms: list[float] = []
        for minibatch in self._minibatches(batch):
            self._optimiser.zero_gradient()
            terms.append(self._add_gradient(minibatch, goal))
            if norms and settings.max_kl is not None and terms[-1].kl > settings.max_kl:
                break
            norms.append(self._optimiser.step(lr, settings.max_grad_norm))

        # Only a later gradient would show that the last step did harm, and it may be saved first.
        if not self._network.is_finite(batch.features[:64]):
            raise DivergedError("the network's output")
        if not first:
            self.agent.observations.measure(rollout.observations)
        metrics = {
            **Terms(*np.mean(terms, axis=0).tolist())._asdict(),
            "explained_variance": explained,
            "grad_norm": float(np.mean(norms)),
            "lr": lr,
            "clip": clip,
            "entropy_bonus": entropy_bonus,
        }
        return Lesson(len(rollout), len(norms), metrics)

    def _prepare(self, rollout: Rollout) -> tuple[Batch, float | None]:
        """The batch to learn from, and the explained variance of the values before learning."""
        agent = self.agent
        features = agent.features(rollout.observations, rollout.seats)
        values = agent.values(features)
        cut_features = agent.features(rollout.cut_observations, rollout.seats[rollout.cut])
        advantages = generalised_advantages(
            rewards=rollout.rewards,
            values=values,
            terminated=rollout.terminated,
            cut=rollout.cut,
            cut_values=agent.values(cut_features),
            gamma=self._settings.gamma,
            gae_lambda=self._settings.gae_lambda,
        )
        returns = values + advantages
        if self._settings.normalise_returns:
            agent.returns = agent.returns.merge(Moments.of(returns[:, None]))
        batch = Batch(
            features=features,
            masks=rollout.masks,
            samples=rollout.samples,
            log_probs=rollout.log_probs,
            advantages=whiten(advantages).astype(np.float32),
            targets=((returns - agent.returns.mean) / agent.returns.scale).astype(np.float32),
        )
        return batch, explained_variance(predictions=values, targets=returns)

    def _minibatches(self, batch: Batch) -> Iterator[Batch]:
        # Near-equal parts, so that no gradient step rests on a small remainder.
        parts = -(-len(batch) // self._settings.minibatch)
        for _ in range(self._settings.epochs):
            for rows in np.array_split(self._generator.permutation(len(batch)), parts):
                yield batch.take(rows)

    def weights(self) -> State:
        return self.agent.state()

    def state(self) -> State:
        return {"adam": self._optimiser.state(), "generator": self._generator.bit_generator.state}

    def restore(self, weights: State, state: State) -> None:
        Agent.from_state(weights).check_fit(self.agent.group)
        self.agent.restore(weights)
        self._optimiser.restore(state["adam"])
        self._generator.bit_generator.state = state["generator"]

    def summary(self) -> str:
        count = sum(parameter.numel() for parameter in self._network.parameters())
        path = "fused kernels" if self._network.fused else "PyTorch"
        return f"{self._network}\n{count:,} parameters, on {path}"
