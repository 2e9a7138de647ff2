"""MB-MPO's loop: keep the real steps, fit the models, and meta-learn in them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from randori.agents.policy_agent import PolicyAgent
from randori.algorithms.mbmpo.dynamics_trainer import DynamicsTrainer
from randori.algorithms.mbmpo.imagined import Tasks
from randori.algorithms.mbmpo.meta_gradient import (
    LossInfo,
    LossWeights,
    Scorer,
    Weights,
    adapted,
    outer_loss,
    revised_weight,
)
from randori.algorithms.mbmpo.real_steps import RealSteps, step_type
from randori.algorithms.mbmpo.requirements import require_room, require_supported
from randori.algorithms.mbmpo.settings import MBMPOSettings
from randori.base.errors import DivergedError, RandoriError, UsageError
from randori.base.threads import side_by_side
from randori.base.types import Array, State
from randori.buffers.rollout import Rollout
from randori.envs.env import EnvSpec
from randori.learning.factory import allow_fusing, saved_policies
from randori.learning.on_policy import AdvantageLearner
from randori.maths.rng import MAX_SEED
from randori.maths.statistics import whiten
from randori.toolkit import Batch, Lesson

_MAX_FAILED_FITS = 3  # In a row. Real steps are too costly to go on spending after that.
_MAX_DEVIATIONS = 2  # The root mean square of a standardised feature in a batch of real steps.
_METRICS = (
    *LossInfo._fields,
    *("grad_norm", "lr", "entropy_bonus", "explained_variance"),
    *("validation_error", "diverged_models", "disagreement", "escapes"),
    *("real_return", "imagined_return", "return_gap"),
)


class MBMPOLearner(AdvantageLearner[MBMPOSettings]):
    """Imagines in its own process, in one batch for all the members."""

    def __init__(
        self, layout: EnvSpec, settings: MBMPOSettings, seed: int, device: torch.device
    ) -> None:
        group = require_supported(layout)
        self._world = DynamicsTrainer(group, settings, seed, device)
        # Each task has a network for its adapted weights to play in and to pass through.
        copies = (PolicyAgent(group, settings.design()) for _ in range(settings.ensemble))
        self._scorers = [Scorer(each.network.to(device), each.actions.bounds()) for each in copies]
        super().__init__(layout, settings, seed, device)
        if self.agent.memory_size:
            raise UsageError("`mbmpo` cannot train a network that has a memory. Use `ppo`.")
        self.notes = {"imagined_steps": 0, "kl_weights": [], "failed_fits": 0}
        self.notes["reward_weights"] = settings.reward_weights  # Of the latest real steps.

    def retune(self, settings: MBMPOSettings) -> None:
        require_room(self.agent, settings)
        self._world.retune(settings)
        super().retune(settings)
        for scorer in self._scorers:
            allow_fusing(scorer, settings.fused)

    def begin_task(self) -> None:
        """The real steps so far are of another task."""
        self._world.begin_task()

    def learn(self, experiences: Sequence[RealSteps], steps: int) -> Lesson:
        play, world = RealSteps.join(experiences), self._world
        if self.notes["reward_weights"] != self.settings.reward_weights:
            self.notes["reward_weights"] = self.settings.reward_weights
            world.begin_task()
        could_imagine, trouble = bool(world.sound) and world.ready, None
        world.add(play.steps, self._generator)
        before = self.weights(), super().state(), world.sound
        found: State = dict.fromkeys(_METRICS) | {"models": {}, "inner": {}}
        try:
            world.check_rules()
            # Before the models, or the policy's statistics, have seen `play`.
            found |= self._compare(play) if could_imagine else {}
            found |= self._improve(play, steps)
        except Exception as error:  # Whatever it is, it must not cost the real steps.
            if isinstance(error, DivergedError) and self.settings.inner_steps:
                error = RandoriError(f"{error} A large `inner_lr` does this too.")
            trouble, self._norms, world.sound = error, [], before[2]
            super().restore(*before[:2])
            world.ensemble.restore(before[0]["aid"])
        if found["diverged_models"] is not None:
            trouble = self._count_failure()
        fields = {name: found.pop(name) for name in ("models", "inner")}
        fields |= {"imagined_steps": self.notes["imagined_steps"], "replay_steps": world.steps}
        return Lesson(len(play.steps), len(self._norms), found, fields=fields, trouble=trouble)

    def weights(self) -> State:
        return super().weights() | {"aid": self._world.ensemble.state()}

    def state(self) -> State:
        return super().state() | {"world": self._world.state()}

    def restore(self, weights: State, state: State) -> None:
        super().restore(weights, state)
        (own,) = saved_policies(weights, [self.agent.group.seats])
        self._world.restore(own["aid"], state["world"])

    def summary(self) -> str:
        return f"{super().summary()}\n{self.settings.ensemble} models: {self._world.ensemble.mlp}"

    def _compare(self, play: RealSteps) -> dict[str, float]:
        """Imagine `play` again, from the same observations and with the policy that played it."""
        tasks, stretches = self._tasks(), play.stretches(self.settings.horizon)
        imagined, real = tasks.replay(self._own_weights(), stretches, self._fresh_seed())
        self.notes["imagined_steps"] += tasks.env.steps
        return {"real_return": real, "imagined_return": imagined, "return_gap": imagined - real}

    def _improve(self, play: RealSteps, steps: int) -> State:
        agent, world, seen = self.agent, self._world, self._few(play.steps["observation"])
        example = agent.inputs(seen, np.zeros((len(seen), 0), np.float32), np.zeros(len(seen), int))
        self._begin(steps, example)
        if self._awaiting_statistics or not self._holding_statistics:
            observations = play.steps["observation"]
            self._measure(observations[world.filter.are_ordinary(observations)])
        found: State = {}
        if world.ready:
            found["models"] = models = world.reconfigure(self._generator)
            found["diverged_models"] = len(models) - len(world.sound)
            if errors := [models[str(member)]["validation_error"] for member in world.sound]:
                found |= self._meta_learn() | {"validation_error": float(np.mean(errors))}
        return found | self._end(example)

    def _measure(self, observations: Array) -> None:
        """Take the policy's statistics from the first real steps, and later only widen them.

        New statistics change the policy everywhere. Running ones close in on wherever a good policy
        stays, and so spoil what it does on the way there, where little is imagined any more.
        """
        codec = self.agent.observations
        if codec.moments.count < self.settings.replay_fill:
            codec.measure(observations)
        elif len(observations):
            held = codec.moments
            mean_square = np.square(codec.box_values(observations) - held.mean).mean(axis=0)
            variance = np.maximum(held.variance, mean_square / _MAX_DEVIATIONS**2)
            codec.adopt(replace(held, variance=variance))

    def _meta_learn(self) -> State:
        settings, tasks = self.settings, self._tasks()
        kl_weights = [*self.notes["kl_weights"], *[1.0] * settings.inner_steps]
        kl_weights, all_returns, all_terms = kl_weights[: settings.inner_steps], [], []
        for _ in range(max(round(self.now(settings.meta_steps)), 1)):
            rollouts, batches = self._adapt(tasks)
            terms = self._take_outer_steps(batches, kl_weights)
            pairs = zip(kl_weights, terms[len(LossInfo._fields) :].tolist(), strict=True)
            kl_weights = [revised_weight(*pair, settings.inner_kl_target) for pair in pairs]
            all_returns.append([tasks.returns(each).mean() for each in rollouts])
            all_terms.append(terms)
        self.notes["kl_weights"] = kl_weights
        self.notes["imagined_steps"] += tasks.env.steps
        returns, means = (np.mean(each, axis=0).tolist() for each in (all_returns, all_terms))
        metrics: State = dict(zip(LossInfo._fields, means, strict=False))
        metrics["explained_variance"] = self._explained
        metrics["disagreement"] = self._disagreement(rollouts[0])
        metrics["escapes"] = tasks.env.escapes / tasks.env.steps
        metrics["inner"] = {
            str(step): {
                "return_before": returns[step],
                "return_after": returns[step + 1],
                "kl": means[len(LossInfo._fields) + step],
                "kl_weight": kl_weights[step],
            }
            for step in range(settings.inner_steps)
        }
        return metrics

    def _adapt(self, tasks: Tasks) -> tuple[list[Rollout], list[list[Batch]]]:
        """Play before each inner step and after the last. Gives each task its list of batches."""
        settings, count = self.settings, len(self._world.sound)
        weights, rollouts = [self._own_weights()] * count, list[Rollout]()
        batches: list[list[Batch]] = [[] for _ in range(count)]
        # With shared starts, a difference between their returns is not the luck of the draw.
        starts = tasks.env.draw_starts(self._generator)
        for step in range(settings.inner_steps + 1):
            rollouts.append(tasks.play(weights, starts, self._fresh_seed()))
            whole, _ = self.prepare(rollouts[-1], settings.gae_lambda)
            for task, rows in enumerate(np.split(np.arange(len(whole)), count)):
                batch = whole.take(rows)
                advantages = whiten(batch.advantages.astype(float)).astype(np.float32)
                batches[task].append(batch := replace(batch, advantages=advantages))
                if step < settings.inner_steps:
                    scores, _ = self._scorers[task].under(weights[task], batch)
                    weights[task] = adapted(weights[task], scores, settings.inner_lr, True)
        return rollouts, batches

    def _take_outer_steps(self, batches: list[list[Batch]], kl_weights: list[float]) -> Array:
        """Returns the last step's terms, as a mean over the tasks."""
        settings, weights = self.settings, self._own_weights()
        goal = LossWeights(
            inner_lr=settings.inner_lr,
            first_order=settings.first_order,
            kl_weights=kl_weights,
            clip=self.now(settings.clip),
            entropy_bonus=self.now(settings.entropy_bonus),
            value_weight=settings.value_weight,
        )

        def work(task: int) -> tuple[Sequence[Tensor | None], Array]:
            loss, terms = outer_loss(self._scorers[task], weights, batches[task], goal)
            return self._optimiser.grads(loss / len(batches)), terms.numpy(force=True)

        for _ in range(settings.epochs):
            gradients, terms = zip(*side_by_side(work, range(len(batches))), strict=True)
            self._optimiser.set_gradient(gradients)
            self.step()
        return np.asarray(np.mean(terms, axis=0, dtype=float))

    def _tasks(self) -> Tasks:
        networks = [scorer.network for scorer in self._scorers[: len(self._world.sound)]]
        for network in networks:  # A user's module may have buffers, and weights that never learn.
            network.load_state_dict(self.agent.network.state_dict())
        return Tasks(self._world.imagine(), self.agent, networks, self.settings.horizon)

    def _disagreement(self, rollout: Rollout) -> float:
        """Where the policy goes in imagination."""
        rows = self._generator.integers(len(rollout), size=512)
        steps = np.zeros(len(rows), step_type(self.agent.group))
        steps["observation"] = rollout.observations[rows]
        steps["action"] = self.agent.actions.decode(rollout.samples[rows])
        return self._world.ensemble.disagreement(self._world.sound, steps)

    def _count_failure(self) -> RandoriError | None:
        count = 0 if self._world.sound else self.notes["failed_fits"] + 1
        self.notes["failed_fits"] = count % _MAX_FAILED_FITS
        if count < _MAX_FAILED_FITS:
            return None
        return RandoriError(
            f"Every model has diverged {count} times in a row. Resume with a lower `model_lr`."
        )

    def _own_weights(self) -> Weights:
        return {name: w for name, w in self.agent.network.named_parameters() if w.requires_grad}

    def _fresh_seed(self) -> int:
        return int(self._generator.integers(MAX_SEED))
