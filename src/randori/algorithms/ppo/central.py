"""PPO for a team, with a central critic (MAPPO; Yu et al., 2022).

Each member acts on its own observation, and is paid the whole team's reward. Its advantages come
from a critic that reads the global state beside that member's own observation and seat.

Departures from the paper, besides PPO's own:
- A dead member has no rows. Its last one is paid all that the team earns until the episode ends.
- The critic has no memory, and its loss is a plain squared error.
- Each policy also learns the team's return from its own observation, for `agent.value`.
"""

from collections.abc import Sequence

import numpy as np
import torch

from randori.algorithms.ppo.learner import PPOLearner
from randori.algorithms.ppo.settings import MAPPOSettings, PPOSettings
from randori.base.types import Array, State
from randori.envs.shape import Layout
from randori.maths.losses import half_squared_error
from randori.maths.streams import Purpose, derive
from randori.nets.network import Inputs, most_rows, summarise
from randori.nets.optimisers import Adam
from randori.toolkit import Batch, Lesson, Rollout
from randori.toolkit.agents import allow_fusing, saved_policies
from randori.toolkit.central import CentralNetwork, overview_for


class MAPPOLearner(PPOLearner):
    """PPO's learner, whose values come from a critic with an optimiser of its own."""

    def __init__(
        self, layout: Layout, settings: MAPPOSettings, seed: int, device: torch.device
    ) -> None:
        self._overview = overview = overview_for(layout, settings)
        super().__init__(layout, settings, seed, device)
        form = (*settings.critic_hidden, 1), settings.activation, settings.normalise_observations
        self._critic = CentralNetwork(overview, self.agent.features, *form)
        self._critic.initialise(np.random.default_rng(derive(seed, Purpose.NETWORK, 1)), blind=True)
        self._critic_optimiser = Adam(self._critic.to(device).parameters())
        self._critic_losses: list[float] = []

    def learn(self, experiences: Sequence[Rollout], steps: int) -> Lesson:
        allow_fusing(self._critic, self.settings.fused)
        for each in experiences:  # No ratio depends on how the critic reads, so this can be first.
            if each.states is not None and len(each):
                self._critic.codec.measure(each.states)
        return super().learn(experiences, steps)

    def prepare(self, rollout: Rollout, gae_lambda: float) -> tuple[Batch, Array]:
        batch, returns = super().prepare(rollout, gae_lambda)
        assert rollout.states is not None
        inputs = self._critic.inputs(rollout.states, batch.inputs.numbers)
        self._critic_losses = self._fit(inputs, batch.targets, self.settings)
        return batch, returns

    def improve(self, rollout: Rollout) -> dict[str, float]:
        metrics = super().improve(rollout)
        return metrics | {"critic_loss": float(np.mean(self._critic_losses))}

    def weights(self) -> State:
        return super().weights() | {"aid": self._critic.state()}

    def state(self) -> State:
        return super().state() | {"critic_optimiser": self._critic_optimiser.state()}

    def restore(self, weights: State, state: State) -> None:
        super().restore(weights, state)
        self._critic.restore(saved_policies(weights, [self.agent.group.seats])[0]["aid"])
        self._critic_optimiser.restore(state["critic_optimiser"])

    def summary(self) -> str:
        return f"{super().summary()}\n{summarise(self._critic, self._critic.mlp.fused)}"

    def _values(self, inputs: Inputs, states: Array | None) -> Array:
        assert states is not None
        both, values = self._critic.inputs(states, inputs.numbers), np.zeros(len(inputs))
        with torch.no_grad():
            for first in range(0, len(both), most := most_rows(bool(both.images))):
                rows = np.arange(first, min(first + most, len(both)))
                values[rows] = self._critic(both.take(rows))[:, 0].numpy(force=True)
        return np.asarray(values * self.agent.returns.scale + self.agent.returns.mean)

    def _fit(self, inputs: Inputs, targets: Array, settings: PPOSettings) -> list[float]:
        losses, parts = [], -(-len(inputs) // settings.minibatch)
        for _ in range(settings.epochs):
            for rows in np.array_split(self._generator.permutation(len(inputs)), parts):
                loss = half_squared_error(
                    predictions=self._critic(inputs.take(rows))[:, 0],
                    targets=self.agent.network.tensor(targets[rows]),
                )
                self._critic_optimiser.zero_gradient()
                loss.backward()
                self._critic_optimiser.step(self._lr, settings.max_grad_norm)
                losses.append(loss.item())
        return losses
