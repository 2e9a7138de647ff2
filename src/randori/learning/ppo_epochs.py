"""What PPO and IMPALA share: steps on the clipped objective, near a teacher and a magnet."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, TypeVar

import numpy as np
from pydantic import Field

from randori.base.conditions import Condition, condition
from randori.base.setting_types import Schedule, TextOrNone, Whole
from randori.base.types import Array, State
from randori.buffers.rollout import Rollout
from randori.learning.algorithm import Lesson
from randori.learning.batch import Batch
from randori.learning.fused_ppo_epochs import run_epochs
from randori.learning.fused_ppo_loss import gradient_adder
from randori.learning.magnet import Magnet
from randori.learning.on_policy import PolicyLearner
from randori.learning.ppo_loss import LossInfo, LossWeights
from randori.learning.settings import PolicySettings
from randori.maths.rng import MAX_SEED
from randori.nets.actor_critic import ActorCritic
from randori.nets.optimisers import StepConfig

_FAR = 50.0  # Past this for each part, a loss grows as its logarithm, so no one row rules.


class ClippedSettings(PolicySettings):
    """The pulls."""

    acting: ClassVar[tuple[str, ...]] = (*PolicySettings.acting, "teacher")
    conditions: ClassVar[tuple[Condition, ...]] = (
        condition("teacher_weight", "a `teacher`", lambda s, _: s.teacher),
        condition("magnet_lag", "a `magnet_weight` above 0", lambda s, _: any(s.magnet_weight)),
        condition("imitation_weight", "`serve --learn`", lambda _, run: run.served),
    )

    teacher: TextOrNone = Field(None, description="A player whose probabilities to stay near.")
    teacher_weight: Schedule = Field(
        (0.1,), description="Weight of KL(teacher, policy); a schedule."
    )
    magnet_weight: Schedule = Field(
        (0.0,), description="Weight of KL(policy, a slowly moving copy of it); a schedule."
    )
    magnet_lag: Whole = Field(
        100_000, ge=1, description="Decisions by which that copy trails, on average."
    )
    imitation_weight: Schedule = Field(
        (1.0,), description="Weight of the actions that a server's clients log; a schedule."
    )

    def _stored_distributions(self) -> int:
        return bool(self.teacher) + any(self.magnet_weight)

    def _infers_whole_batches(self) -> bool:
        return super()._infers_whole_batches() or any(self.magnet_weight)


OwnSettings = TypeVar("OwnSettings", bound=ClippedSettings)


class ClippedLearner(PolicyLearner[OwnSettings]):
    """It lacks `improve`, which is to call `take_epochs`."""

    _magnet: Magnet | None = None
    _imitated: tuple[float, ...] = ()  # The losses of the iteration in hand.

    def objective(self, clip: float) -> LossWeights:
        """The weights of the loss as they now stand."""
        settings = self.settings
        pulls = map(self.now, (settings.teacher_weight, settings.magnet_weight))
        return LossWeights(clip, self.now(settings.entropy_bonus), settings.value_weight, *pulls)

    def take_epochs(
        self, batch: Batch, goal: LossWeights, epochs: int, size: int, max_kl: float | None = None
    ) -> Array:
        """Step through `batch`, whose advantages are `whitened`, in minibatches of about `size`.

        Returns their `LossInfo` [minibatch, term]. One after the first whose KL is over `max_kl` is
        the last, and takes no step.
        """
        network, shown = self.agent.network, batch.shown is not None and batch.shown.any()
        plain = shown or self._warming or network.memory_size
        if isinstance(network, ActorCritic) and network.fused and not plain:
            stride = StepConfig(float(self._lr), float(self.settings.max_grad_norm or math.inf))
            seeds = self._generator.integers(MAX_SEED, size=epochs)
            found, norms = run_epochs(
                network, self._optimiser, batch, goal, stride, size, seeds, max_kl
            )
            self._norms += norms.tolist()
            return found
        terms: list[LossInfo] = []
        for minibatch in (each for _ in range(epochs) for each in self.minibatches(batch, size)):
            if minibatch.shown is not None and minibatch.shown.any():
                minibatch = self._imitate(minibatch, minibatch.shown)
            terms.append(self._add_surrogate(minibatch, goal))
            if len(terms) > 1 and max_kl is not None and terms[-1].kl > max_kl:
                break
            self.step()
        return np.array(terms)

    def mean_terms(self, terms: Array) -> dict[str, float]:
        """As metrics. A pull that is off has none."""
        means = LossInfo(*np.mean(terms, axis=0).tolist())._asdict()
        pulls = {"teacher_kl": self.settings.teacher, "magnet_kl": self._magnet}
        shown = {"imitation_loss": float(np.mean(self._imitated))} if self._imitated else {}
        return {name: mean for name, mean in means.items() if pulls.get(name, True)} | shown

    def retune(self, settings: OwnSettings) -> None:
        super().retune(settings)
        self._add_surrogate = gradient_adder(self.agent.network)

    def learn(self, experiences: Sequence[Rollout], steps: int) -> Lesson:
        self._imitated = ()
        pulled = any(self.settings.magnet_weight)
        self._magnet = (self._magnet or Magnet(self.agent)) if pulled else None
        lesson = super().learn(experiences, steps)
        if self._magnet is not None:
            self._magnet.follow(lesson.trained_steps / self.settings.magnet_lag)
        return lesson

    def state(self) -> State:
        return super().state() | {"magnet": self._magnet and self._magnet.state()}

    def restore(self, weights: State, state: State) -> None:
        super().restore(weights, state)
        if state["magnet"] is None:
            self._magnet = None
        else:
            self._magnet = self._magnet or Magnet(self.agent)
            self._magnet.restore(state["magnet"])

    def _recorded(self, rollout: Rollout) -> Batch:
        batch = super()._recorded(rollout)
        odds = None if self._magnet is None else self._magnet.odds(batch.inputs, batch.masks)
        return replace(
            batch, teacher_odds=rollout.teacher_odds, magnet_odds=odds, shown=rollout.shown
        )

    def _imitate(self, minibatch: Batch, shown: Array) -> Batch:
        """Raise the likelihood of the `shown` rows, and leave them nothing for the surrogate.

        There they take the policy's likeliest action, whose ratio is 1 however far off theirs was.
        """
        network, masks = self.agent.network, minibatch.masks
        outputs = network(minibatch.inputs).policy
        legal = None if masks is None else network.tensor(masks)
        log_probs, _ = network.head.score(outputs, legal, network.tensor(minibatch.samples))
        losses, far = -log_probs[network.tensor(shown)], _FAR * network.head.parts
        loss = (losses.clamp(max=far) + far * (losses.clamp(min=far) / far).log()).mean()
        (self.now(self.settings.imitation_weight) * float(shown.mean()) * loss).backward()
        self._imitated += (loss.item(),)
        numbers, unused = outputs.contiguous().numpy(force=True), np.zeros(len(shown), np.uint64)
        likeliest, present = network.head.sample(numbers, masks, unused, greedy=True)
        return replace(
            minibatch,
            samples=np.where(shown[:, None], likeliest, minibatch.samples),
            log_probs=np.where(shown, present, minibatch.log_probs),
        )
