"""Learns the actions of a dataset, until the validation loss stops falling."""

from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import numpy as np
import torch

from randori.algorithms.imitation.loss import Scorecard
from randori.algorithms.imitation.settings import ImitationSettings
from randori.algorithms.imitation.stopping import Verdicts
from randori.base.types import Array, State
from randori.envs.shape import Layout
from randori.experience.examples import Examples, Reading, in_dataset
from randori.experience.sequences import Sequences
from randori.nets.actor_critic import ActorCritic
from randori.nets.network import Inputs, Network, most_rows
from randori.players.policy_agent import PolicyAgent
from randori.players.saving import weights_of
from randori.toolkit import Batch, Lesson
from randori.toolkit.learning import AgentLearner


class Cloner(AgentLearner[ImitationSettings]):
    """While the latest validation is not the best, the run's agent is the one that was.

    That agent has the `temperature` in its weights. The one that learns never does.
    """

    _spare: PolicyAgent | None = None
    _temperature: float | None = None  # At the last iteration, or at the start from an agent.

    def __init__(
        self, layout: Layout, settings: ImitationSettings, seed: int, device: torch.device
    ) -> None:
        self._verdicts, self._epoch = Verdicts(), 0.0
        super().__init__(layout, settings, seed, device)

    @property
    def finished(self) -> str | None:
        """The setting that says to stop, if one does."""
        patience = self.settings.patience
        if self._temperature not in (None, self.settings.temperature):
            return None  # The agent has yet to be saved with the new one.
        if patience is not None and self._verdicts.stale >= patience:
            return "patience"
        return "epochs" if self._epoch >= self.settings.epochs else None

    def learn(self, experiences: Sequence[Reading], steps: int) -> Lesson:
        ((examples, epoch, validation, skipped),) = experiences
        metrics: dict[str, float | None] = {}
        self._norms = []
        if rows := np.count_nonzero(examples.weights):
            metrics = self._fit(examples, steps)
        if validation is not None:
            self._validate(validation)
        self._epoch, self._temperature = epoch, self.settings.temperature
        fields = {"epoch": epoch, "skipped": skipped}
        metrics |= self._verdicts.metrics(with_best=self.settings.patience is not None)
        return Lesson(int(rows), len(self._norms), metrics, fields=fields)

    def retune(self, settings: ImitationSettings) -> None:
        super().retune(settings)
        self._verdicts.hold_to([settings.patience, *settings.lr])

    def weights(self) -> State:
        verdicts, settings, weights = self._verdicts, self.settings, super().weights()
        if verdicts.has_worsened and settings.patience is not None:
            weights = verdicts.best_weights or weights
        if settings.temperature == 1:
            return weights
        self._spare = self._spare or PolicyAgent(self.agent.group, self.agent.design)
        self._spare.restore(weights)
        cast(ActorCritic, self._spare.network).sharpen(settings.temperature)
        return weights | {"weights": weights_of(self._spare.network)}

    def state(self) -> State:
        latest = None if self._temperature is None else super().weights()
        own = {"verdicts": dict(vars(self._verdicts)), "epoch": self._epoch, "latest": latest}
        return super().state() | own | {"temperature": self._temperature}

    def restore(self, weights: State, state: State) -> None:
        super().restore(state["latest"] or weights, state)
        self._verdicts, self._epoch = Verdicts(**state["verdicts"]), state["epoch"]
        self._temperature = state["temperature"] or self.settings.temperature
        self.retune(self.settings)

    def _fit(self, examples: Examples, steps: int) -> dict[str, float | None]:
        settings, card = self.settings, Scorecard(self.agent.network)
        self._steps, is_new = steps, self._epoch < 1  # Later epochs hold nothing new.
        if self._awaiting_statistics or (is_new and not self._holding_statistics):
            where = in_dataset(examples.origins)
            self._outliers.measure(self.agent.observations, examples.views, where)
        batch, sequences = self._prepare(examples, learning=True)
        few = batch.inputs.take(self._few(np.arange(len(batch))))
        self._begin(steps, few)
        self._lr *= 1 if settings.patience is None else self._verdicts.lr_share
        for minibatch in batch.split(settings.minibatch, sequences, self._generator):
            card.loss(minibatch, settings.value_weight, self.now(settings.entropy_bonus)).backward()
            self.step(settings.weight_decay)
        return card.means() | self._end(few)

    def _validate(self, parts: Iterable[Examples]) -> None:
        card = Scorecard(self.agent.network)
        for examples in (each for each in parts if each.weights.any()):
            batch, sequences = self._prepare(examples, learning=False)
            size, order = most_rows(bool(batch.inputs.images)), np.random.default_rng(0)
            with torch.no_grad():
                for minibatch in batch.split(size, sequences, order):
                    card.loss(minibatch, self.settings.value_weight, 0)
        if metrics := card.as_validation():
            self._verdicts.note(metrics, super().weights())

    def _prepare(self, examples: Examples, learning: bool) -> tuple[Batch, Sequences | None]:
        agent, count, sequences = self.agent, len(examples), None
        memory = np.zeros((count, agent.network.memory_size), np.float32)
        inputs = agent.inputs(examples.views, memory, examples.seats)
        if memory.size:
            sequences = Sequences.cut(np.roll(examples.first, -1), self.settings.sequence)
            recall(agent.network, inputs, sequences, examples.first)
        targets = blank = np.zeros(count, np.float32)
        if self.settings.value_weight:
            lasts, values = np.arange(count) + examples.ahead, np.zeros(count)
            needed = np.unique(lasts[examples.discounts > 0])
            values[needed] = agent.values(inputs.take(needed))
            targets = self._standardised(
                examples.returns + examples.discounts * values[lasts], measure=learning
            )
        masks = examples.masks if examples.masks.size else None
        batch = Batch(inputs, masks, examples.samples, blank, examples.weights, targets)
        whole = sequences is not None or examples.weights.all()
        return batch if whole else batch.take(np.flatnonzero(examples.weights)), sequences


def recall(network: Network, inputs: Inputs, sequences: Sequences, first: Array) -> None:
    """Give each row of `inputs` the memory that the earlier rows of its life lead to."""
    onward = ~np.roll(first, -1)
    for lot in _in_order(sequences, first, most_rows(bool(inputs.images))):
        rows, counts = sequences.packed(lot)
        with torch.no_grad():
            after = network(inputs.take(rows, counts)).memory.numpy(force=True)
        inputs.memory[rows[onward[rows]] + 1] = after[onward[rows]]


def _in_order(sequences: Sequences, first: Array, size: int) -> Iterator[Array]:
    """Lots of about `size` rows: each life's first sequence, then its second, and so on."""
    begins = np.append(first[sequences.starts], True)
    wave = np.flatnonzero(begins[:-1])
    while len(wave):
        yield from np.array_split(wave, min(-(-sequences.lengths[wave].sum() // size), len(wave)))
        wave = wave[~begins[wave + 1]] + 1
