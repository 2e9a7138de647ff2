"""The learner of MuZero and AlphaZero."""

import collections
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from randori.agents.agent import require_alike
from randori.agents.saving import group_of
from randori.agents.search_agent import KIND, SearchAgent
from randori.algorithms.muzero import value_range
from randori.algorithms.muzero.actor import SelfPlayData, only_group
from randori.algorithms.muzero.episodes import row_type
from randori.algorithms.muzero.loss import Losses, Unrolls, augment, make_unrolls, muzero_losses
from randori.algorithms.muzero.reanalyse import ReanalyseConfig, Reanalyser, ReanalyseTask
from randori.algorithms.muzero.settings import AlphaZeroSettings, MuZeroSettings
from randori.base.errors import DivergedError, UsageError
from randori.base.memory import Need, require_memory
from randori.base.threads import parallel_map
from randori.base.types import Array, State
from randori.buffers.replay import Episodes
from randori.envs.env import EnvSpec
from randori.envs.symmetries import Symmetries
from randori.learning.off_policy import OffPolicyLearner
from randori.learning.outliers import RowLocator, near_step
from randori.maths.rng import Purpose, derive
from randori.maths.schedules import scheduled
from randori.nets.network import Inputs, find_device, summarise
from randori.nets.optimisers import SGD, Adam
from randori.nets.precision import set_precision
from randori.toolkit import Lesson

_ADVANTAGE_WEIGHT = 10  # Its errors are small beside the other losses.
_MIN_PRIORITY = 0.01  # In typical rewards.
_LINEAR_FIT_MOVES = 8192  # That the linear part of the dynamics is initialised from.

_Settings = MuZeroSettings | AlphaZeroSettings

_UPDATE_METRICS = (
    *Losses._fields,
    *("grad_norm", "clipped_share", "reanalysed_share", "researched_share", "served_share"),
)


class SearchLearner(OffPolicyLearner[_Settings]):
    """A learner of the search's policies and n-step returns, and in MuZero of the dynamics."""

    def __init__(
        self, env_spec: EnvSpec, settings: _Settings, seed: int, device: torch.device
    ) -> None:
        self._agent = _init_agent(env_spec, settings, derive(seed, Purpose.NETWORK))
        self._model = self._agent.model
        network = self._model.network.to(device)
        self._target = Reanalyser(self._agent.state(), device)
        self._symmetries: Symmetries | None = None
        self._own_steps = 0  # In a league, fewer than the `steps` that its schedules follow.
        self.threads = 1 if network.fused else None
        optimiser = (Adam if settings.optimiser == "adam" else SGD)(network.parameters())
        super().__init__(settings, seed, env_spec.seats, row_type(self._model), optimiser)

    def retune(self, settings: _Settings) -> None:
        self._agent.require_room(settings.play_search_config())
        piece_rows = settings.sequence + settings.unroll + settings.td_steps + 1
        self.require_replay_capacity(settings, piece_rows)
        step_bytes = 2 * self.row_dtype.itemsize + 4 * self._model.network.state_size
        batch_bytes = settings.minibatch * (settings.unroll + 1) * step_bytes
        require_memory(Need("A minibatch", batch_bytes, "Lower `minibatch`."))
        device = settings.reanalyse_device and find_device(settings.reanalyse_device)
        self._target.agent.model.network.to(device or self._model.network.device)
        for model in self._model, self._target.agent.model:
            set_precision(model.network, settings.precision)
        self.settings = settings
        self._agent.search_config = settings.play_search_config()

    def begin_task(self) -> None:
        """Drop the earlier task's experience, and measure the range of values again."""
        super().begin_task()
        self._model.support = self._model.support._replace(fitted=False)

    @property
    def replay_steps(self) -> int:
        """The rows that may be sampled. The others repeat a piece's start, or end a cut game."""
        return self.replay.num_starts

    def learn(self, experiences: Sequence[SelfPlayData], steps: int) -> Lesson:
        settings, experiences = self.settings, self.pooled(experiences)
        new_steps = sum(each.steps for each in experiences)
        self.begin_iteration(steps, new_steps)
        self._own_steps += new_steps
        self._symmetries = experiences[-1].symmetries

        served_batches, refreshed_rows = self._receive_reanalysis(experiences)
        is_new_task = self.replay.awaits_new_task
        self._store(Episodes.join([each.episodes for each in experiences]), near_step(steps))
        if is_new_task:  # The target network's range of values is the old task's.
            self.update_target()

        updates = self.updates_due
        if updates and settings.dynamics and not self.updates:
            self._model.network.fit_linear_dynamics(self._sample_transitions())
        lr = scheduled(settings.lr, steps, settings.schedule_steps)
        # With `reanalyse_on` = games, the actors do all the searching.
        share = 0.0 if settings.reanalyse_on == "games" else settings.reanalyse_share
        reanalysis = self._reanalyse_config(share)
        totals = dict.fromkeys(_UPDATE_METRICS, 0.0)
        generator = self.replicas.own_generator(self.generator)
        for _ in self.gradient_steps():
            if served_batches:
                batch = served_batches.popleft()
                totals["served_share"] += 1
            else:
                batch = self._target.refresh(self._sample(generator), reanalysis, generator)
            for name, value in self._update(batch, lr).items():
                totals[name] += value
        if updates:
            self._check_after_updates(batch, totals["clipped_share"] / updates)

        totals["researched_share"] += refreshed_rows / settings.minibatch
        values = np.concatenate([each.values for each in experiences])
        depths = np.concatenate([each.depths for each in experiences])
        metrics = {
            **{name: total / updates if updates else None for name, total in totals.items()},
            "lr": lr,
            "temperature": self._temperature(steps),
            "updates_per_step": self.updates / self._own_steps,
            **self.replay_metrics(),
            "search_value": float(values.mean()) if len(values) else None,
            "search_depth": float(depths.mean()) if len(depths) else None,
        }
        return Lesson(updates * self.replicas.share_of(settings.minibatch), updates, metrics)

    def _store(self, episodes: Episodes, where: RowLocator) -> None:
        """Add `episodes` to the buffer, and fit the observation statistics and the support."""
        if not len(episodes.rows):
            return
        settings, model, rows = self.settings, self._model, episodes.rows
        self.outliers.measure(model.observations, rows["sight"]["view"], where)
        rows["rewards"] = self.outliers.clip_rewards(rows["rewards"], where)
        # An outlier does not widen the support. Its targets stop at the last atom.
        rewards = self.outliers.accepted_rewards(rows["rewards"])
        if not model.support.fitted and rewards.any():
            model.support = value_range.first_support(
                episodes, rewards, settings.bins, settings.gamma, settings.max_value
            )
        elif settings.max_value is None:
            model.support = value_range.widened(model.support, episodes, rewards, settings.gamma)
        elif model.support.fitted:  # It may be another run's, or from before a change of setting.
            model.support = model.support._replace(reach=settings.max_value)
        if not settings.priority_power:
            self.replay.reset_priorities()
        self.replay.add(episodes, self.generator, settings.admit)

    def _sample(self, generator: np.random.Generator) -> Unrolls:
        settings, replay = self.settings, self.replay
        size = self.replicas.share_of(settings.minibatch)
        sampled = replay.sample(size, generator, settings.priority_correction)
        batch = make_unrolls(replay, *sampled, settings.unroll, settings.td_steps, settings.gamma)
        if settings.symmetries and self._symmetries is not None:
            augment(batch, self._symmetries, generator)
        return batch

    def _sample_transitions(self) -> Iterator[tuple[Inputs, Inputs]]:
        """Batches of the network's inputs before and after a move."""
        for _ in range(math.ceil(_LINEAR_FIT_MOVES / self.settings.minibatch)):
            batch = self._sample(self.generator)
            model_input = batch.rows["sight"][batch.is_real[:, 1]]
            yield self._model.inputs(model_input[:, 0]), self._model.inputs(model_input[:, 1])

    def _update(self, batch: Unrolls, lr: float) -> dict[str, float]:
        """Take one gradient step, renew the batch's priorities, and return the step's metrics."""
        settings, model, size = self.settings, self._model, len(batch.rows)
        loss_weights = (  # In the order of `Losses`.
            1,
            settings.value_weight,
            settings.outcome_weight,
            settings.outcome_weight,
            settings.consistency_weight,
            settings.outcome_weight,
            _ADVANTAGE_WEIGHT,
        )

        def grads_of(starts: slice) -> tuple[Sequence[torch.Tensor | None], Array, Array]:
            sums, values = muzero_losses(model, batch.take(starts), settings.consistency_weight > 0)
            losses = torch.stack(sums) / size
            grads = self.optimiser.grads(losses @ losses.new_tensor(loss_weights))
            return grads, losses.numpy(force=True), values

        # Whether to split depends on sizes alone, so the number of cores changes no bit.
        split = size > 1 and model.should_use_two_threads(batch.rows.size // 4)
        parts = [slice(size // 2), slice(size // 2, None)] if split else [slice(None)]
        grads, losses, values = zip(*parallel_map(grads_of, parts), strict=True)
        self.optimiser.set_gradient(grads)
        grad_norm = self.optimiser.step(
            lr, settings.max_grad_norm, settings.momentum, settings.weight_decay
        )

        targets = batch.value_targets()
        if settings.priority_power:
            own_targets = targets[np.arange(size), 0, batch.rows["sight"]["seat"][:, 0]]
            errors = np.abs(np.concatenate(values) - own_targets) / model.support.unit
            priorities = (errors + _MIN_PRIORITY) ** settings.priority_power
            self.replay.update_priorities(batch.indices, priorities)
        return {
            **dict(zip(Losses._fields, np.sum(losses, axis=0).tolist(), strict=True)),
            "grad_norm": grad_norm,
            "clipped_share": float(np.mean(np.abs(targets) > model.support.reach * 1.001)),
            "reanalysed_share": batch.reanalysed / max(int(batch.has_value.sum()), 1),
            "researched_share": batch.researched / size,
        }

    def _check_after_updates(self, last: Unrolls, clipped_share: float) -> None:
        """Stop if the network has diverged, and widen the support if targets have outgrown it."""
        settings, model = self.settings, self._model
        if not all(np.isfinite(each).all() for each in model.evaluate(last.rows["sight"][:8, 0])):
            raise DivergedError("the network's output")
        if settings.max_value is None:
            rewards = self.outliers.accepted_rewards(last.rows["rewards"])
            support = value_range.outgrown(model.support, clipped_share, rewards, settings.gamma)
            model.support = max(self.replicas.gather(support), key=lambda each: each.reach)

    def update_target(self) -> None:
        self._target.agent.restore(self._agent.state())

    def actor_tasks(self, count: int) -> list[ReanalyseTask]:
        """Reanalysis for the actors, with enough in each task for one fragment's updates."""
        settings, replay = self.settings, self.replay
        if settings.reanalyse_on == "learner" or not (self.updates and replay.num_starts):
            return []
        updates = math.ceil(settings.updates_per_step * settings.envs * settings.rollout)
        config = self._reanalyse_config(settings.reanalyse_share)
        weights = self._target.agent.state()
        tasks, generator = [], self.replicas.own_generator(self.generator)
        for _ in range(count):
            common = config, int(generator.integers(2**63)), weights, replay.task_start
            if settings.reanalyse_on == "batches":
                batches = [self._sample(generator) for _ in range(updates)]
                tasks.append(ReanalyseTask(*common, batches=batches))
            else:
                held = replay.num_rows
                size = min(math.ceil(settings.reanalyse_share * updates * settings.minibatch), held)
                # Rows that lie together, so that few shards need saving again.
                indices = replay.first + (generator.integers(held) + np.arange(size)) % held
                tasks.append(ReanalyseTask(*common, indices=indices, rows=replay.read(indices)))
        return tasks

    def _receive_reanalysis(
        self, experiences: Sequence[SelfPlayData]
    ) -> tuple[collections.deque[Unrolls], int]:
        """Write back the rows that actors refreshed. Returns their batches, and the row count."""
        batches: list[Unrolls] = []
        refreshed_rows = 0
        for task in (each.actor_task for each in experiences):
            if task is None or task.task_start != self.replay.task_start:
                continue
            batches.extend(task.batches)
            if task.rows is not None and task.indices is not None:
                rows = task.rows
                self.replay.update_rows(task.indices, policy=rows["policy"], values=rows["values"])
                refreshed_rows += len(rows)
        return collections.deque(batches[self.replicas.rank :: self.replicas.count]), refreshed_rows

    def _reanalyse_config(self, share: float) -> ReanalyseConfig:
        return ReanalyseConfig(self.settings.reanalyse_values, share, self.settings.search_config())

    def weights(self) -> State:
        return {**self._agent.state(), "temperature": self._temperature(self.steps)}

    def state(self) -> State:
        state = super().state()
        state["counts"].insert(1, self._own_steps)
        return state | {"target": self._target.agent.state(), "symmetries": self._symmetries}

    def restore(self, weights: State, state: State) -> None:
        if weights["kind"] != KIND or weights["design"]["dynamics"] != self.settings.dynamics:
            raise UsageError(
                "The --init agent must come from the same algorithm. To fine-tune a policy "
                "network or a `bc` agent, use `ppo`."
            )
        require_alike(group_of(weights), self._agent.group)
        self._agent.restore(weights)
        self._target.agent.restore(state["target"])
        self._symmetries = state["symmetries"] and tuple(state["symmetries"])
        counts = list(state["counts"])
        self._own_steps = counts.pop(1)
        super().restore(weights, state | {"counts": counts})

    def summary(self) -> str:
        return summarise(self._model.network, self._model.network.fused)

    def _temperature(self, steps: int) -> float:
        return scheduled(self.settings.temperature, steps, self.settings.schedule_steps)


def _init_agent(env_spec: EnvSpec, settings: _Settings, seed: int) -> SearchAgent:
    """An agent with fresh weights.

    Only what is saved follows `seed`. Anything else that a user's module draws as it is built must
    come out the same in an actor and in a loaded agent, which are built with no seed.
    """
    arguments = only_group(env_spec), settings.design(), settings.play_search_config()
    agent = SearchAgent(*arguments)
    network = agent.model.network
    if not network.fused:
        network.load_state_dict(SearchAgent(*arguments, seed).model.network.state_dict())
    network.initialise(np.random.default_rng(seed))
    return agent
