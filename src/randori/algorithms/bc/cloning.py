"""Cloning: learning from a dataset, until the validation loss stops falling."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch

from randori.agents.policy_agent import PolicyAgent
from randori.agents.saving import weights_of
from randori.algorithms.bc.loss import ImitationMetrics, imitation_loss
from randori.algorithms.bc.settings import ImitationSettings
from randori.base.types import Array, State
from randori.buffers.sequences import Sequences
from randori.datasets.examples import DatasetBatch, Examples, in_dataset
from randori.envs.env import EnvSpec
from randori.learning.batch import minibatch_rows
from randori.learning.train_state import TrainState
from randori.nets.actor_critic import ActorCritic
from randori.nets.network import Inputs, Network, max_rows
from randori.nets.replicas import Replicas
from randori.toolkit import (
    Batch,
    Lesson,
)

_MIN_IMPROVEMENT = 1e-3  # Without it, a loss that tends to 0 would never stop improving.


@dataclass
class EarlyStopping:
    """The record of validations that decides when cloning stops. Its fields are stored by name."""

    latest: dict[str, float] = field(default_factory=dict)  # The metrics of the latest validation.
    best: dict[str, float] = field(default_factory=dict)  # Those of the one with the lowest loss.
    best_weights: State | None = None
    stale: int = 0  # Validations in a row with no real improvement.
    lr_share: float = 1.0  # A factor on the learning rate, which halves at each of those.
    goal: float | None = None  # A loss below this is a real improvement.
    terms: list[float | None] = field(default_factory=list)  # The `patience` and `lr` in force.

    def retune(self, patience: int | None, lr: Sequence[float]) -> None:
        """Go on under these settings. If they are new, the count and the rate begin afresh."""
        terms: list[float | None] = [patience, *lr]
        if terms != self.terms:
            self.terms = terms
            self.stale = 0
            self.lr_share = 1.0

    def update(self, metrics: dict[str, float], weights: State) -> None:
        """Count a validation of `weights`."""
        self.latest = metrics
        loss = metrics["validation_loss"]
        if not self.best or loss <= self.best["validation_loss"]:
            self.best = metrics
            self.best_weights = weights
        if self.goal is None or loss < self.goal:
            self.goal = loss - _MIN_IMPROVEMENT
            self.stale = 0
        else:
            self.stale += 1
            self.lr_share /= 2

    @property
    def has_worsened(self) -> bool:
        """Whether the latest validation is not the best."""
        return self.latest != self.best

    def best_metrics(self) -> dict[str, float]:
        """The chief metrics of the best validation."""
        names = "validation_loss", "validation_accuracy", "validation_action_error"
        return {f"best_{name}": self.best[name] for name in names if name in self.best}


class BCLearner:
    """The `Learner` of a dataset's actions, which stops once the validation loss stops falling.

    While the latest validation is not the best, the run's agent is the one that was. That agent has
    the `temperature` in its weights. The one that learns never does.
    """

    def __init__(
        self, env_spec: EnvSpec, settings: ImitationSettings, seed: int, device: torch.device
    ) -> None:
        self.train_state = TrainState(env_spec, settings, seed, device)
        self.agent = self.train_state.agent
        self._early_stopping = EarlyStopping()
        self._epoch = 0.0
        self._temperature: float | None = None  # At the last iteration, or at a start from `init`.
        self._tempered_agent: PolicyAgent | None = None  # A copy in which to apply it.
        self.retune(settings)

    def learn(self, experiences: Sequence[DatasetBatch], steps: int) -> Lesson:
        ((examples, epoch, validation, skipped),) = experiences
        metrics: dict[str, float | None] = {}
        rows, updates = int(np.count_nonzero(examples.weights)), 0
        if rows:
            metrics = self._fit(examples, steps)
            updates = len(self.train_state.grad_norms)
        if validation is not None:
            self._validate(validation)
        self._epoch = epoch
        self._temperature = self.settings.temperature
        metrics |= self._early_stopping.latest
        if self.settings.patience is not None:
            metrics |= self._early_stopping.best_metrics()
        replicas = self.train_state.optimiser.replicas
        own_rows = len(range(replicas.rank, rows, replicas.count))
        return Lesson(own_rows, updates, metrics, fields={"epoch": epoch, "skipped": skipped})

    def _fit(self, examples: Examples, steps: int) -> dict[str, float | None]:
        """Make one pass of gradient steps over `examples`, and return the metrics."""
        settings, train_state = self.settings, self.train_state
        train_state.steps = steps  # Whether statistics are held depends on it.
        is_new = self._epoch < 1  # Later epochs repeat the same observations.
        if train_state.awaits_statistics or (is_new and not train_state.holds_statistics):
            where = in_dataset(examples.origins)
            train_state.outliers.measure(self.agent.observations, examples.preprocessed_obs, where)
        batch, sequences = self._make_batch(examples, update_statistics=True)
        check_inputs = batch.inputs.take(train_state.first_few(np.arange(len(batch))))
        train_state.begin_iteration(steps, check_inputs)
        if settings.patience is not None:
            train_state.lr *= self._early_stopping.lr_share

        metrics = ImitationMetrics()
        for minibatch in self._minibatches(batch, sequences):
            loss = imitation_loss(
                self.agent.network,
                minibatch,
                metrics,
                value_weight=settings.value_weight,
                entropy_bonus=train_state.now(settings.entropy_bonus),
            )
            loss.backward()
            train_state.step(settings.weight_decay)
        return metrics.means() | train_state.end_iteration()

    def _minibatches(self, batch: Batch, sequences: Sequences | None) -> Iterator[Batch]:
        """This replica's part of each minibatch. All replicas have the same `batch`."""
        replicas = self.train_state.optimiser.replicas
        count = min(math.ceil(len(batch) / self.settings.minibatch) * replicas.count, len(batch))
        picks = list(minibatch_rows(len(batch), count, sequences, self.train_state.generator))
        for first in range(0, len(picks), replicas.count):
            yield batch.take(*picks[(first + replicas.rank) % len(picks)])

    def _validate(self, chunks: Iterable[Examples]) -> None:
        network, value_weight = self.agent.network, self.settings.value_weight
        metrics = ImitationMetrics()
        for examples in chunks:
            if not examples.weights.any():
                continue
            batch, sequences = self._make_batch(examples, update_statistics=False)
            size = max_rows(bool(batch.inputs.images))
            with torch.no_grad():
                for rows in batch.split(size, sequences, np.random.default_rng(0)):
                    imitation_loss(
                        network, rows, metrics, value_weight=value_weight, entropy_bonus=0
                    )
        if means := metrics.validation_means():
            self._early_stopping.update(means, self.agent.state())

    def _make_batch(
        self, examples: Examples, update_statistics: bool
    ) -> tuple[Batch, Sequences | None]:
        """`examples` with n-step value targets, and their sequences if the network has memory."""
        agent, count = self.agent, len(examples)
        hidden_states = np.zeros((count, agent.network.memory_size), np.float32)
        inputs = agent.inputs(examples.preprocessed_obs, hidden_states, examples.seats)
        sequences = None
        if hidden_states.size:
            sequences = Sequences.cut(np.roll(examples.first, -1), self.settings.sequence)
            fill_hidden_states(agent.network, inputs, sequences, examples.first)
        targets = zeros = np.zeros(count, np.float32)
        if self.settings.value_weight:
            bootstrap_rows = np.arange(count) + examples.ahead
            needed = np.unique(bootstrap_rows[examples.discounts > 0])
            values = np.zeros(count)
            values[needed] = agent.values(inputs.take(needed))
            returns = examples.returns + examples.discounts * values[bootstrap_rows]
            targets = self.train_state.value_targets(returns, update_statistics)
        masks = examples.masks if examples.masks.size else None
        batch = Batch(inputs, masks, examples.samples, zeros, examples.weights, targets)
        if sequences is None and not examples.weights.all():
            batch = batch.take(np.flatnonzero(examples.weights))
        return batch, sequences

    @property
    def finished(self) -> str | None:
        """The setting that says to stop, if one does."""
        patience = self.settings.patience
        if self._temperature not in (None, self.settings.temperature):
            return None  # The agent has yet to be saved with the new one.
        if patience is not None and self._early_stopping.stale >= patience:
            return "patience"
        return "epochs" if self._epoch >= self.settings.epochs else None

    def join(self, replicas: Replicas) -> None:
        """As in `DataParallel`. All read the same data, so only gradients need sharing."""
        self.train_state.optimiser.replicas = replicas

    def retune(self, settings: ImitationSettings) -> None:
        self.train_state.retune(settings)
        self.settings = settings
        self.threads = self.train_state.threads
        self._early_stopping.retune(settings.patience, settings.lr)

    def weights(self) -> State:
        settings, weights = self.settings, self.agent.state()
        if self._early_stopping.has_worsened and settings.patience is not None:
            weights = self._early_stopping.best_weights or weights
        if settings.temperature == 1:
            return weights
        if self._tempered_agent is None:
            self._tempered_agent = PolicyAgent(self.agent.group, self.agent.design)
        self._tempered_agent.restore(weights)
        network = cast(ActorCritic, self._tempered_agent.network)
        network.sharpen(settings.temperature)
        return weights | {"weights": weights_of(network)}

    def state(self) -> State:
        return self.train_state.state() | {
            "verdicts": dict(vars(self._early_stopping)),
            "epoch": self._epoch,
            "latest": None if self._temperature is None else self.agent.state(),
            "temperature": self._temperature,
        }

    def restore(self, weights: State, state: State) -> None:
        self.train_state.restore(state["latest"] or weights, state)
        self._early_stopping = EarlyStopping(**state["verdicts"])
        self._epoch = state["epoch"]
        self._temperature = state["temperature"] or self.settings.temperature
        self.retune(self.settings)

    def summary(self) -> str:
        return self.train_state.summary()


def fill_hidden_states(
    network: Network, inputs: Inputs, sequences: Sequences, is_first: Array
) -> None:
    """Give each row of `inputs` the hidden state that the earlier rows of its episode lead to."""
    has_next = ~np.roll(is_first, -1)
    for chunk in _in_time_order(sequences, is_first, max_rows(bool(inputs.images))):
        rows, counts = sequences.packed(chunk)
        with torch.no_grad():
            after = network(inputs.take(rows, counts)).memory.numpy(force=True)
        inputs.memory[rows[has_next[rows]] + 1] = after[has_next[rows]]


def _in_time_order(sequences: Sequences, is_first: Array, size: int) -> Iterator[Array]:
    """Chunks of about `size` rows: each episode's first sequence, then its second, and so on."""
    begins_episode = np.append(is_first[sequences.starts], True)
    current = np.flatnonzero(begins_episode[:-1])
    while len(current):
        chunks = math.ceil(sequences.lengths[current].sum() / size)
        yield from np.array_split(current, min(chunks, len(current)))
        current = current[~begins_episode[current + 1]] + 1
