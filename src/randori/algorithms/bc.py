"""Behavioural cloning (Pomerleau, 1988), and distillation (Rusu et al., 2016).

Given data, raise the weighted likelihood of the recorded actions. Given a teacher, let the student
play, and draw it towards what the teacher would do in each state that it meets. The student then
learns to mend its own mistakes, as in DAgger (Ross et al., 2011).

Departures from the papers:
- A value is learned too, so that reinforcement learning can begin with a critic.
- The student always drives, and learns from its latest states only. None are aggregated.

The settings of cloning and distillation.

The loss of imitation, and the measures of how well it is going.

Early stopping: what the validations so far say about going on.

Learns the actions of a dataset, until the validation loss stops falling.

Learns what a teacher would do in the states that the student reaches.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from pydantic import Field

from randori.agents.policy_agent import PolicyAgent
from randori.agents.saving import weights_of
from randori.base.conditions import Condition, condition
from randori.base.errors import UsageError
from randori.base.setting_types import (
    CountOrNone,
    Number,
    Positive,
    PositiveOrNone,
    PositiveSchedule,
    Schedule,
    TextOrNone,
    Whole,
)
from randori.base.types import Array, State
from randori.buffers.sequences import Sequences
from randori.datasets.examples import DatasetBatch, Examples, in_dataset
from randori.datasets.settings import ExtractionSettings, LoaderSettings
from randori.envs.env import EnvSpec
from randori.learning.base import AgentLearner
from randori.nets.actor_critic import ActorCritic
from randori.nets.network import Inputs, Network, max_rows
from randori.toolkit import (
    Algorithm,
    Batch,
    Learner,
    Lesson,
    PolicyLearner,
    PolicySettings,
    Rollout,
    policy_actor,
)

# A teacher never runs out, so only a budget ends its lessons.
_WITH_A_TEACHER = {"rollout": 64, "epochs": 4, "lr": (3e-3, 1e-4), "budget": 300_000}
_WITH_A_TEACHER["schedule_steps"] = _WITH_A_TEACHER["budget"]
FOR_DATA = *ExtractionSettings.model_fields, *LoaderSettings.model_fields, "temperature", "patience"


class ImitationSettings(LoaderSettings, ExtractionSettings, PolicySettings):
    """The defaults are for data. `_WITH_A_TEACHER` replaces some."""

    fixed: ClassVar[tuple[str, ...]] = (*PolicySettings.fixed, *ExtractionSettings.model_fields)
    acting: ClassVar[tuple[str, ...]] = (*PolicySettings.acting, "teacher")
    in_self_play: ClassVar[Mapping[str, Any]] = {}
    conditions: ClassVar[tuple[Condition, ...]] = (
        Condition(FOR_DATA, "--data, in place of a `teacher`", lambda s, _: not s.teacher),
        condition("default_rating", "`rating_weights`", lambda s, _: s.rating_weights),
        condition(
            "gamma td_steps max_reward normalise_returns",
            "a `value_weight` above 0",
            lambda s, _: s.value_weight,
        ),
    )

    rollout: Whole = PolicySettings._with_default("rollout", 512)
    budget: Whole = PolicySettings._with_default("budget", 10**15)
    lr: PositiveSchedule = PolicySettings._with_default("lr", (3e-3,))
    entropy_bonus: Schedule = PolicySettings._with_default("entropy_bonus", (0.0,))
    max_grad_norm: PositiveOrNone = PolicySettings._with_default("max_grad_norm", 2.0)
    initial_std: Positive = PolicySettings._with_default("initial_std", 0.5)

    teacher: TextOrNone = Field(None, description="A player to distil, in place of --data.")
    epochs: Whole = Field(
        500, ge=1, description="Most passes over the data; with a teacher, passes over each batch."
    )
    minibatch: Whole = Field(256, ge=1, description="Decisions in one gradient step.")
    weight_decay: Number = Field(
        0.01, ge=0, le=10, description="Each step shrinks the weights by this times `lr`."
    )
    temperature: Number = Field(
        1.0, ge=0.01, le=100, description="Below 1, the clone favours the data's likelier actions."
    )
    patience: CountOrNone = Field(
        5, description="Stop after so many validations in a row that are no better; none for never."
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        settings = super().parse(values)
        if settings.teacher is None:
            if settings.opening or settings.reward_weights:
                name = "opening" if settings.opening else "reward_weights"
                raise UsageError(f"`{name}` needs play, and so a `teacher`. Leave it out.")
            if settings.temperature != 1 and settings.network is not None:
                raise UsageError("`temperature` cannot reach into your `network`. Leave it out.")
            return settings
        return super().parse(_WITH_A_TEACHER | dict(values))

    def _stored_distributions(self) -> int:
        return int(self.teacher is not None)

    def _infers_whole_batches(self) -> bool:
        return super()._infers_whole_batches() or self.teacher is None  # To validate.

    def revised(self, changes: Mapping[str, Any], moved_code: bool = False) -> Self:
        new = super().revised(changes, moved_code)
        if (new.teacher is None) != (self.teacher is None):
            raise UsageError(
                "A run learns from either --data or a `teacher` throughout. Begin another with "
                "--init."
            )
        return new


@dataclass
class ImitationMetrics:
    """Means over every batch that it is shown, weighted by each row's `advantages`.

    A row is to be like its teacher's odds if it has any, and otherwise like its sample.
    """

    network: Network
    _sums: dict[str, float] = field(default_factory=dict)
    _weight: float = 0.0

    def loss(self, batch: Batch, value_weight: float, entropy_bonus: float) -> torch.Tensor:
        """The mean over `batch` of weight * (policy loss + value loss - entropy)."""
        network, head = self.network, self.network.head
        outputs, values, _ = network(batch.inputs)
        masks = None if batch.masks is None else network.tensor(batch.masks)
        log_probs, entropies = head.score(outputs, masks, network.tensor(batch.samples))
        losses = -log_probs
        if batch.teacher_odds is not None:
            losses = head.divergence(outputs, masks, network.tensor(batch.teacher_odds), True)
        errors = 0.5 * (values - network.tensor(batch.targets)).square()

        terms = {"policy_loss": losses, "entropy": entropies, "value_loss": errors}
        rows = {name: each.numpy(force=True) for name, each in terms.items()}
        if not value_weight:
            del rows["value_loss"]
        gaps = head.likeliest(outputs.numpy(force=True), batch.masks) - batch.samples
        if discrete := len(head.edges) - 1:
            rows["accuracy"] = (gaps[:, :discrete] == 0).all(axis=1)
        if head.parts > discrete:
            rows["action_error"] = np.abs(gaps[:, discrete:]).mean(axis=1)
        self._weight += float(batch.advantages.sum(dtype=float))
        for name, each in rows.items():
            total = float((each * batch.advantages).sum(dtype=float))
            self._sums[name] = self._sums.get(name, 0.0) + total

        whole: torch.Tensor = losses + value_weight * errors - entropy_bonus * entropies
        return (whole * network.tensor(batch.advantages)).mean()

    def means(self) -> dict[str, float]:
        """As metrics."""
        return {name: total / self._weight for name, total in self._sums.items()}

    def as_validation(self) -> dict[str, float]:
        """The same, for rows that have not been learned from."""
        means = self.means().items()
        return {f"validation_{name.removeprefix('policy_')}": mean for name, mean in means}


_MIN_GAIN = 1e-3  # Of the loss. Without it, a loss that tends to 0 would never stop improving.


@dataclass
class EarlyStopping:
    """`best` and `latest` are the metrics of validations."""

    latest: dict[str, float] = field(default_factory=dict)
    best: dict[str, float] = field(default_factory=dict)
    best_weights: State | None = None
    stale: int = 0  # Validations in a row with no real gain.
    lr_share: float = 1.0  # It halves at each of those.
    goal: float | None = None  # A loss below this is a real gain.
    terms: list[float | None] = field(default_factory=list)

    def hold_to(self, terms: list[float | None]) -> None:
        """Go on under these settings. If they are new, the count and the rate begin afresh."""
        if terms != self.terms:
            self.terms, self.stale, self.lr_share = terms, 0, 1.0

    def note(self, metrics: dict[str, float], weights: State) -> None:
        """Count a validation of `weights`."""
        self.latest, loss = metrics, metrics["validation_loss"]
        if not self.best or loss <= self.best["validation_loss"]:
            self.best, self.best_weights = metrics, weights
        if self.goal is None or loss < self.goal:
            self.goal, self.stale = loss - _MIN_GAIN, 0
        else:
            self.stale, self.lr_share = self.stale + 1, self.lr_share / 2

    @property
    def has_worsened(self) -> bool:
        """Whether the latest validation is not the best."""
        return self.latest != self.best

    def metrics(self, with_best: bool) -> dict[str, float]:
        """Those of the latest validation, and if they are wanted the chief ones of the best."""
        chief = "validation_loss", "validation_accuracy", "validation_action_error"
        return self.latest | {
            f"best_{name}": self.best[name] for name in chief if name in self.best and with_best
        }


class BCLearner(AgentLearner[ImitationSettings]):
    """While the latest validation is not the best, the run's agent is the one that was.

    That agent has the `temperature` in its weights. The one that learns never does.
    """

    _spare: PolicyAgent | None = None
    _temperature: float | None = None  # At the last iteration, or at the start from an agent.

    def __init__(
        self, layout: EnvSpec, settings: ImitationSettings, seed: int, device: torch.device
    ) -> None:
        self._verdicts, self._epoch = EarlyStopping(), 0.0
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

    def learn(self, experiences: Sequence[DatasetBatch], steps: int) -> Lesson:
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
        self._verdicts, self._epoch = EarlyStopping(**state["verdicts"]), state["epoch"]
        self._temperature = state["temperature"] or self.settings.temperature
        self.retune(self.settings)

    def _fit(self, examples: Examples, steps: int) -> dict[str, float | None]:
        settings, card = self.settings, ImitationMetrics(self.agent.network)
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
        card = ImitationMetrics(self.agent.network)
        for examples in (each for each in parts if each.weights.any()):
            batch, sequences = self._prepare(examples, learning=False)
            size, order = max_rows(bool(batch.inputs.images)), np.random.default_rng(0)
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
    for lot in _in_order(sequences, first, max_rows(bool(inputs.images))):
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


_GAE_LAMBDA = 0.95  # For the value's targets.


class DistillationLearner(PolicyLearner[ImitationSettings]):
    """Every rollout is new, so each is first used for validation. The value is the student's."""

    def improve(self, rollout: Rollout) -> dict[str, float]:
        settings, network, odds = self.settings, self.agent.network, rollout.teacher_odds
        assert odds is not None
        batch = replace(
            self.prepare(rollout, _GAE_LAMBDA)[0],
            samples=network.head.likeliest(odds, None),
            advantages=np.ones(len(rollout), np.float32),
            teacher_odds=odds,
        )
        unseen, seen = ImitationMetrics(network), ImitationMetrics(network)
        weights = settings.value_weight, self.now(settings.entropy_bonus)
        with torch.no_grad():
            for minibatch in self.minibatches(batch, settings.minibatch):
                unseen.loss(minibatch, *weights)
        for _ in range(settings.epochs):
            for minibatch in self.minibatches(batch, settings.minibatch):
                seen.loss(minibatch, *weights).backward()
                self.step(settings.weight_decay)
        return seen.means() | unseen.as_validation()


def _learner(
    layout: EnvSpec, settings: ImitationSettings, seed: int, device: torch.device
) -> Learner[Any]:
    learner = (BCLearner if settings.teacher is None else DistillationLearner)(
        layout, settings, seed, device
    )
    learner.agent.cloned = True
    return learner


BC: Algorithm[ImitationSettings, Any] = Algorithm(
    "Behavioural cloning of --data, or distillation of a `teacher`.",
    ImitationSettings,
    _learner,
    policy_actor,
)
