"""MB-MPO's learner: keep the real steps, fit the models, and meta-learn the policy in them.

A task is one model. Each meta step imagines a rollout in every task, adapts the policy to that task
by an inner gradient step, and imagines again. The outer loss is that of the adapted policies, and
is differentiated through the inner steps.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from randori.agents.policy_agent import PolicyAgent
from randori.algorithms.mbmpo.dynamics_trainer import DynamicsTrainer
from randori.algorithms.mbmpo.imagined import TaskSampler, Weights
from randori.algorithms.mbmpo.real_steps import RealSteps, step_type
from randori.algorithms.mbmpo.settings import MBMPOSettings, require_room, require_supported
from randori.algorithms.ppo import clipped_surrogate
from randori.base.errors import DivergedError, RandoriError, UsageError
from randori.base.threads import parallel_map
from randori.base.types import Array, State
from randori.buffers.rollout import Rollout
from randori.envs.env import EnvSpec
from randori.learning.algorithm import Lesson
from randori.learning.batch import ActionEvaluation, Batch, score
from randori.learning.factory import allow_fusing, saved_policies
from randori.learning.on_policy import gae_batch
from randori.learning.train_state import TrainState
from randori.maths.losses import half_squared_error, sampled_kl
from randori.maths.rng import MAX_SEED
from randori.maths.sampling import BOUND_WEIGHT
from randori.maths.statistics import whiten
from randori.nets.network import Network

_MAX_FAILED_FITS = 3  # In a row. Real steps are too costly to go on spending after that.
_MAX_DEVIATIONS = 2  # The root mean square of a standardised feature in a batch of real steps.

_LOSS_METRICS = "policy_loss", "value_loss", "entropy", "kl"
_METRICS = (
    *_LOSS_METRICS,
    *("grad_norm", "lr", "entropy_bonus", "explained_variance"),
    *("validation_error", "diverged_models", "disagreement", "escapes"),
    *("real_return", "imagined_return", "return_gap"),
)


class MBMPOLearner:
    """The `Learner` of MB-MPO, which holds a policy in training and an ensemble of models."""

    def __init__(
        self, env_spec: EnvSpec, settings: MBMPOSettings, seed: int, device: torch.device
    ) -> None:
        group = require_supported(env_spec)
        self._dynamics = DynamicsTrainer(group, settings, seed, device)
        # Each task has a network for its adapted weights to play in and to pass through.
        copies = (PolicyAgent(group, settings.design()) for _ in range(settings.ensemble))
        self._task_policies = [FunctionalPolicy(each.network.to(device)) for each in copies]
        self.train_state = TrainState(env_spec, settings, seed, device)
        self.agent = self.train_state.agent
        self.retune(settings)
        if self.agent.memory_size:
            raise UsageError(
                "`mbmpo` cannot train a recurrent network (one with a memory). Use `ppo`."
            )
        self.train_state.notes = {
            "imagined_steps": 0,
            "kl_weights": [],
            "failed_fits": 0,
            "reward_weights": settings.reward_weights,  # Of the latest real steps.
        }

    def learn(self, experiences: Sequence[RealSteps], steps: int) -> Lesson:
        dynamics, train_state = self._dynamics, self.train_state
        real = RealSteps.join(experiences)
        if train_state.notes["reward_weights"] != self.settings.reward_weights:
            train_state.notes["reward_weights"] = self.settings.reward_weights
            dynamics.begin_task()
        had_models = bool(dynamics.usable_members) and dynamics.ready
        dynamics.add(real.steps, train_state.generator)

        old_weights, old_state = self.weights(), train_state.state()
        old_members = dynamics.usable_members
        metrics: State = dict.fromkeys(_METRICS) | {"models": {}, "inner": {}}
        failure: Exception | None = None
        try:
            dynamics.check_user_fns()
            if had_models:  # Before the models, or the policy's statistics, have seen these steps.
                metrics |= self._compare_returns(real)
            metrics |= self._update(real, steps)
        except Exception as error:  # Whatever it is, undo the update but keep the real steps.
            failure = error
            if isinstance(error, DivergedError) and self.settings.inner_steps:
                failure = RandoriError(f"{error} A large `inner_lr` can also cause this.")
            train_state.restore(old_weights, old_state)
            train_state.grad_norms = []
            dynamics.ensemble.restore(old_weights["aid"])
            dynamics.usable_members = old_members
        if metrics["diverged_models"] is not None:
            failure = self._count_failed_fit()

        fields = {
            "models": metrics.pop("models"),
            "inner": metrics.pop("inner"),
            "imagined_steps": train_state.notes["imagined_steps"],
            "replay_steps": dynamics.steps,
        }
        updates = len(train_state.grad_norms)
        return Lesson(len(real.steps), updates, metrics, fields=fields, trouble=failure)

    def take_logged(self, rollouts: Iterator[Rollout]) -> None:
        """As in `TakesLoggedSteps`. It fits the models, and trains the policy in them."""
        real = RealSteps.join([RealSteps.logged(each, self.agent) for each in rollouts])
        self._dynamics.add(real.steps, self.train_state.generator)
        self._dynamics.check_user_fns()
        self._update(real, steps=0)

    def _compare_returns(self, real: RealSteps) -> dict[str, float]:
        """Imagine `real` again, from the same observations and with the policy that played it."""
        sampler = self._task_sampler()
        segments = real.segments(self.settings.horizon)
        imagined, actual = sampler.compare_returns(self._meta_weights(), segments, self._seed())
        self.train_state.notes["imagined_steps"] += sampler.env.steps
        return {"real_return": actual, "imagined_return": imagined, "return_gap": imagined - actual}

    def _update(self, real: RealSteps, steps: int) -> State:
        """Update the policy's statistics, the models, and then the policy. Returns metrics."""
        dynamics, train_state = self._dynamics, self.train_state
        obs = real.steps["observation"]
        few = train_state.first_few(obs)
        no_memory = np.zeros((len(few), 0), np.float32)
        example = self.agent.inputs(few, no_memory, np.zeros(len(few), int))
        train_state.begin_iteration(steps, example)
        if train_state.awaits_statistics or not train_state.holds_statistics:
            self._update_statistics(obs[dynamics.filter.are_ordinary(obs)])
        metrics: State = {}
        if dynamics.ready:
            models = dynamics.fit_models(train_state.generator)
            errors = [models[str(member)]["validation_error"] for member in dynamics.usable_members]
            metrics = {"models": models, "diverged_models": len(models) - len(errors)}
            if errors:
                metrics |= self._meta_learn() | {"validation_error": float(np.mean(errors))}
        return metrics | train_state.end_iteration()

    def _update_statistics(self, obs: Array) -> None:
        """Take the policy's statistics from the first real steps, and later only widen them.

        New statistics change the policy everywhere. Running ones close in on wherever a good policy
        stays, and so spoil what it does on the way there, where little is imagined any more.
        """
        codec = self.agent.observations
        if codec.moments.count < self.settings.replay_fill:
            codec.measure(obs)
        elif len(obs):
            moments = codec.moments
            mean_square = np.square(codec.box_values(obs) - moments.mean).mean(axis=0)
            variance = np.maximum(moments.variance, mean_square / _MAX_DEVIATIONS**2)
            codec.set_moments(replace(moments, variance=variance))

    def _meta_learn(self) -> State:
        """Take this iteration's meta steps, and return their metrics."""
        settings, train_state = self.settings, self.train_state
        sampler = self._task_sampler()
        # A resumed run may have more inner steps than before, or fewer.
        kl_weights = train_state.notes["kl_weights"][: settings.inner_steps]
        kl_weights += [1.0] * (settings.inner_steps - len(kl_weights))
        all_returns, all_terms = [], []
        for _ in range(max(round(train_state.now(settings.meta_steps)), 1)):
            rollouts, batches = self._imagine_and_adapt(sampler)
            terms = self._take_outer_steps(batches, kl_weights)
            inner_kls = terms[len(_LOSS_METRICS) :].tolist()
            kl_weights = [
                adapt_kl_weight(weight, kl, settings.inner_kl_target)
                for weight, kl in zip(kl_weights, inner_kls, strict=True)
            ]
            all_returns.append([sampler.returns(rollout).mean() for rollout in rollouts])
            all_terms.append(terms)
        train_state.notes["kl_weights"] = kl_weights
        train_state.notes["imagined_steps"] += sampler.env.steps

        returns = np.mean(all_returns, axis=0).tolist()
        mean_terms = np.mean(all_terms, axis=0).tolist()
        metrics: State = dict(zip(_LOSS_METRICS, mean_terms, strict=False))
        metrics["explained_variance"] = train_state.explained_variance
        metrics["disagreement"] = self._disagreement(rollouts[0])
        metrics["escapes"] = sampler.env.escapes / sampler.env.steps
        metrics["inner"] = {
            str(step): {
                "return_before": returns[step],
                "return_after": returns[step + 1],
                "kl": mean_terms[len(_LOSS_METRICS) + step],
                "kl_weight": kl_weights[step],
            }
            for step in range(settings.inner_steps)
        }
        return metrics

    def _imagine_and_adapt(self, sampler: TaskSampler) -> tuple[list[Rollout], list[list[Batch]]]:
        """A rollout from before each inner step and after the last, and each task's batches."""
        settings = self.settings
        tasks = len(self._dynamics.usable_members)
        weights = [self._meta_weights()] * tasks
        rollouts: list[Rollout] = []
        batches: list[list[Batch]] = [[] for _ in range(tasks)]
        # With shared starts, a difference between the rollouts' returns is not down to luck.
        starts = sampler.env.sample_starts(self.train_state.generator)
        for step in range(settings.inner_steps + 1):
            rollouts.append(sampler.rollout_from(weights, starts, self._seed()))
            whole, _ = gae_batch(self.train_state, rollouts[-1], settings.gae_lambda)
            for task, rows in enumerate(np.split(np.arange(len(whole)), tasks)):
                batch = whole.take(rows)
                advantages = whiten(batch.advantages.astype(float)).astype(np.float32)
                batch = replace(batch, advantages=advantages)
                batches[task].append(batch)
                if step < settings.inner_steps:
                    scores = self._task_policies[task].evaluate(weights[task], batch)
                    # These weights only play, so they need no second derivatives.
                    weights[task] = inner_step(
                        weights[task], scores, settings.inner_lr, first_order=True
                    )
        return rollouts, batches

    def _take_outer_steps(self, batches: list[list[Batch]], kl_weights: list[float]) -> Array:
        """Take `epochs` steps on the tasks' mean outer loss. Returns the last step's mean terms."""
        settings, train_state = self.settings, self.train_state
        weights = self._meta_weights()
        config = MetaLossConfig(
            inner_lr=settings.inner_lr,
            first_order=settings.first_order,
            kl_weights=kl_weights,
            clip=train_state.now(settings.clip),
            entropy_bonus=train_state.now(settings.entropy_bonus),
            value_weight=settings.value_weight,
        )

        def task_grads(task: int) -> tuple[Sequence[Tensor | None], Array]:
            loss, terms = outer_loss(self._task_policies[task], weights, batches[task], config)
            return train_state.optimiser.grads(loss / len(batches)), terms.numpy(force=True)

        tasks = range(len(batches))
        on_cpu = self._task_policies[0].network.device.type == "cpu"  # A device gets one thread.
        for _ in range(settings.epochs):
            results = parallel_map(task_grads, tasks) if on_cpu else map(task_grads, tasks)
            grads, terms = zip(*results, strict=True)
            train_state.optimiser.set_gradient(grads)
            train_state.step()
        return np.asarray(np.mean(terms, axis=0, dtype=float))

    def _task_sampler(self) -> TaskSampler:
        tasks = len(self._dynamics.usable_members)
        networks = [policy.network for policy in self._task_policies[:tasks]]
        for network in networks:  # A user's module may have buffers, and weights that never learn.
            network.load_state_dict(self.agent.network.state_dict())
        env = self._dynamics.imagined_env()
        return TaskSampler(env, self.agent, networks, self.settings.horizon)

    def _disagreement(self, rollout: Rollout) -> float:
        """The models' disagreement on some steps of an imagined `rollout`."""
        rows = self.train_state.generator.integers(len(rollout), size=512)
        steps = np.zeros(len(rows), step_type(self.agent.group))
        steps["observation"] = rollout.observations[rows]
        steps["action"] = self.agent.actions.decode(rollout.samples[rows])
        return self._dynamics.ensemble.disagreement(self._dynamics.usable_members, steps)

    def _count_failed_fit(self) -> RandoriError | None:
        """Count the fits in a row in which every model diverged. Too many give an error."""
        notes = self.train_state.notes
        count = 0 if self._dynamics.usable_members else notes["failed_fits"] + 1
        notes["failed_fits"] = count % _MAX_FAILED_FITS
        if count < _MAX_FAILED_FITS:
            return None
        return RandoriError(
            f"Every model has diverged {count} times in a row. Resume with a lower `model_lr`."
        )

    def _meta_weights(self) -> Weights:
        return {name: w for name, w in self.agent.network.named_parameters() if w.requires_grad}

    def _seed(self) -> int:
        return int(self.train_state.generator.integers(MAX_SEED))

    def retune(self, settings: MBMPOSettings) -> None:
        require_room(self.agent, settings)
        self._dynamics.retune(settings)
        self.train_state.retune(settings)
        self.settings = settings
        self.threads = self.train_state.threads
        for policy in self._task_policies:
            allow_fusing(policy, settings.fused)

    def begin_task(self) -> None:
        """Set the real steps so far aside, since the environment has changed."""
        self._dynamics.begin_task()

    def weights(self) -> State:
        return self.agent.state() | {"aid": self._dynamics.ensemble.state()}

    def state(self) -> State:
        return self.train_state.state() | {"world": self._dynamics.state()}

    def restore(self, weights: State, state: State) -> None:
        self.train_state.restore(weights, state)
        (own,) = saved_policies(weights, [self.agent.group.seats])
        self._dynamics.restore(own["aid"], state["world"])

    def summary(self) -> str:
        models = f"{self.settings.ensemble} models: {self._dynamics.ensemble.mlp}"
        return f"{self.train_state.summary()}\n{models}"


class FunctionalPolicy(nn.Module):
    """A `network` that can be run with any weights. Each thread needs its own.

    The weights pass through the network's own `forward`. So the inner step works for users'
    modules, and the fused kernels do all but the second derivative.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Batch) -> ActionEvaluation:
        return score(self.network, batch)

    def evaluate(self, weights: Weights, batch: Batch) -> ActionEvaluation:
        """The scores of `batch`, with gradients that reach `weights`."""
        named = {f"network.{name}": each for name, each in weights.items()}
        scores: ActionEvaluation = torch.func.functional_call(self, named, (batch,))
        return scores


def inner_step(
    weights: Weights, scores: ActionEvaluation, inner_lr: float, first_order: bool
) -> Weights:
    """The weights one step up the gradient of mean(ratio * advantage), for `scores` under them.

    With the ratio, the step stays right when the outer loss has moved `weights` from those that
    played.
    """
    surrogate = ((scores.log_probs - scores.old_log_probs).exp() * scores.advantages).mean()
    grads = torch.autograd.grad(
        surrogate,
        [*weights.values()],
        retain_graph=True,
        create_graph=not first_order,
        allow_unused=True,
    )
    pairs = zip(weights.items(), grads, strict=True)
    return {name: old if grad is None else old + inner_lr * grad for (name, old), grad in pairs}


class MetaLossConfig(NamedTuple):
    """The hyperparameters of `outer_loss`, with schedules at their present values."""

    inner_lr: float
    first_order: bool
    kl_weights: Sequence[float]  # One for each inner step.
    clip: float
    entropy_bonus: float
    value_weight: float


def outer_loss(
    policy: FunctionalPolicy, weights: Weights, batches: Sequence[Batch], config: MetaLossConfig
) -> tuple[Tensor, Tensor]:
    """The loss for one task's `batches`, of which number i was played after i inner steps.

    With it come its terms: the `_LOSS_METRICS`, and then the KL before each inner step. The value
    loss is from before the inner steps, and the other metrics from after them.
    """
    scores = policy.evaluate(weights, batches[0])
    value_loss = half_squared_error(predictions=scores.values, targets=scores.targets)
    loss = config.value_weight * value_loss + BOUND_WEIGHT * scores.bound_losses.mean()

    inner_kls = []
    for batch, kl_weight in zip(batches[1:], config.kl_weights, strict=True):
        inner_kls.append(sampled_kl(scores.log_probs - scores.old_log_probs))
        loss = loss + kl_weight * inner_kls[-1]
        weights = inner_step(weights, scores, config.inner_lr, config.first_order)
        scores = policy.evaluate(weights, batch)

    log_ratios = scores.log_probs - scores.old_log_probs
    entropy = scores.entropies.mean()
    policy_loss = clipped_surrogate(
        log_ratios=log_ratios, advantages=scores.advantages, clip=config.clip
    )
    terms = torch.stack([policy_loss, value_loss, entropy, sampled_kl(log_ratios), *inner_kls])
    return loss + policy_loss - config.entropy_bonus * entropy, terms.detach()


def adapt_kl_weight(weight: float, kl: float, target: float) -> float:
    """A KL penalty's next weight, by the rule of Schulman et al. (2017), within bounds."""
    if kl > 1.5 * target:
        weight *= 2
    elif kl < target / 1.5:
        weight /= 2
    return min(max(weight, 1e-3), 1e3)
