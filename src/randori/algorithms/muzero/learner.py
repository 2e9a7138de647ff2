"""Keeps the replay, and trains the network on it at a set ratio to play."""

import collections
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from randori.agents.policy import require_alike
from randori.agents.saving import group_of
from randori.agents.search_agent import KIND, SearchAgent
from randori.algorithms.muzero import value_range
from randori.algorithms.muzero.actor import SelfPlayData
from randori.algorithms.muzero.episodes import row_type
from randori.algorithms.muzero.loss import Losses, Unrolls, losses, turn, unrolled
from randori.algorithms.muzero.reanalyse import ReanalyseConfig, Reanalyser, ReanalyseTask
from randori.algorithms.muzero.requirements import only_group
from randori.algorithms.muzero.settings import AlphaZeroSettings, MuZeroSettings
from randori.base.errors import DivergedError, UsageError
from randori.base.memory import Need, require_memory
from randori.base.threads import side_by_side
from randori.base.types import Array, State
from randori.buffers.replay import Episodes, ReplayBuffer, require_capacity
from randori.envs.env import EnvSpec
from randori.envs.symmetries import Symmetries
from randori.learning.outliers import OutlierGuard, Where, near_step
from randori.maths.rng import Purpose, derive
from randori.maths.schedules import scheduled
from randori.nets.network import Inputs, find_device, summarise
from randori.nets.optimisers import SGD, Adam
from randori.toolkit import Lesson

_MIN_PRIORITY = 0.01  # In typical rewards.
_PRIMING_MOVES = 8192


class SearchLearner:
    """Each step of play earns `updates_per_step` updates, to be made once the replay has filled.

    So the ratio holds wherever the steps were played, and however they were batched.
    """

    def __init__(
        self,
        layout: EnvSpec,
        settings: MuZeroSettings | AlphaZeroSettings,
        seed: int,
        device: torch.device,
    ) -> None:
        group, design, own = only_group(layout), settings.design(), derive(seed, Purpose.NETWORK)
        self._agent = SearchAgent(group, design, settings.play_style())
        self._guide, network = self._agent.guide, self._agent.guide.network
        if not network.fused:  # As in `newborn`, only what is saved follows the run's seed.
            drawn = SearchAgent(group, design, settings.play_style(), own)
            network.load_state_dict(drawn.guide.network.state_dict())
        network.initialise(np.random.default_rng(own))
        kind = Adam if settings.optimiser == "adam" else SGD
        self._optimiser = kind(network.to(device).parameters())
        self._generator = np.random.default_rng(derive(seed, Purpose.LEARNER))
        self._target = Reanalyser(self._agent.state(), device)
        self._kind, self.settings = row_type(self._guide), settings
        self._replay = self._new_replay(settings)
        self._symmetries: Symmetries | None = None
        self._outliers = OutlierGuard(layout.seats)
        self._steps = self._updates = 0
        self._played = 0  # In a league, fewer than the steps that its schedules follow.
        self._earned = 0.0  # Updates that are still to be made.
        self._reward_weights = dict(settings.reward_weights)  # Of the rewards in the replay.
        self.threads = 1 if network.fused else None
        self.retune(settings)

    def retune(self, settings: MuZeroSettings | AlphaZeroSettings) -> None:
        self._agent.require_room(settings.play_style())
        self._require_room(settings)
        device = settings.reanalyse_device and find_device(settings.reanalyse_device)
        self._target.agent.guide.network.to(device or self._guide.network.device)
        self.settings, self._agent.style = settings, settings.play_style()

    def begin_task(self) -> None:
        """Drop the replay, and the updates that it earned. The values' range is measured again."""
        self._replay.begin_task()
        self._outliers.forget_ranges()
        self._earned, self._reward_weights = 0.0, dict(self.settings.reward_weights)
        self._guide.support = self._guide.support._replace(fitted=False)

    def actor_tasks(self, count: int) -> list[ReanalyseTask]:
        """Enough reanalysis, in each, for the updates that one fragment earns."""
        settings, replay, generator = self.settings, self._replay, self._generator
        if settings.reanalyse_on == "learner" or not (self._updates and replay.starts):
            return []
        updates = math.ceil(settings.updates_per_step * settings.envs * settings.rollout)
        weights, actor_tasks = self._target.agent.state(), []
        for _ in range(count):
            seed = int(generator.integers(2**63))
            start = self._brief(settings.reanalyse_share), seed, weights, replay.task_from
            if settings.reanalyse_on == "batches":
                actor_tasks.append(
                    ReanalyseTask(*start, batches=[self._draw() for _ in range(updates)])
                )
                continue
            held = replay.end - replay.first
            wanted = min(math.ceil(settings.reanalyse_share * updates * settings.minibatch), held)
            # Rows that lie together, so that few shards need saving again.
            numbers = replay.first + (generator.integers(held) + np.arange(wanted)) % held
            actor_tasks.append(ReanalyseTask(*start, numbers=numbers, rows=replay.read(numbers)))
        return actor_tasks

    def learn(self, experiences: Sequence[SelfPlayData], steps: int) -> Lesson:
        settings, played = self.settings, sum(each.steps for each in experiences)
        if (
            settings.reward_weights != self._reward_weights
        ):  # Not in `retune`, which may be a trial.
            self.begin_task()
        self._symmetries, self._steps = experiences[-1].symmetries, steps + played
        self._played += played
        self._earned += settings.updates_per_step * played
        actor_tasks = [each.actor_task for each in experiences if each.actor_task is not None]
        done = [
            actor_task
            for actor_task in actor_tasks
            if actor_task.task_from == self._replay.task_from
        ]
        first_of_task = self._replay.awaits_new_task
        refreshed = sum(self._write_back(actor_task) for actor_task in done)
        items = Episodes.join([each.items for each in experiences])
        self._store(items, near_step(steps))
        if first_of_task:  # Its range of values is the old task's.
            self._target.agent.restore(self._agent.state())

        replay, lr = self._replay, scheduled(settings.lr, steps, settings.schedule_steps)
        # A window that has begun to drop games will never be fuller.
        overflowed = replay.first > replay.task_from
        ready = replay.starts >= settings.replay_fill or self._updates or overflowed
        updates = int(self._earned + 1e-6) if ready and replay.starts else 0
        finished = collections.deque(batch for actor_task in done for batch in actor_task.batches)
        own = self._brief(settings.reanalyse_share * (settings.reanalyse_on != "games"))
        totals: collections.Counter[str] = collections.Counter()
        if updates and settings.dynamics and not self._updates:
            self._guide.network.prime(self._moves())
        for _ in range(updates):
            if self._updates % settings.target_updates == 0:
                self._target.agent.restore(self._agent.state())
            totals["served_share"] += bool(finished)
            batch = (
                finished.popleft()
                if finished
                else self._target.finish(self._draw(), own, self._generator)
            )
            totals.update(self._update(batch, lr))
        self._earned -= updates
        if updates:
            self._review(batch, totals["clipped_share"] / updates)

        totals["researched_share"] += refreshed / settings.minibatch  # type: ignore[assignment]
        names = [*Losses._fields, "grad_norm", "clipped_share"]
        names += ["reanalysed_share", "researched_share", "served_share"]
        values = np.concatenate([each.values for each in experiences])
        depths = np.concatenate([each.depths for each in experiences])
        metrics = {
            **{name: totals[name] / updates if updates else None for name in names},
            "lr": lr,
            "temperature": self._temperature(steps),
            "updates_per_step": self._updates / self._played,
            "replay_games": replay.items,
            "replay_steps": replay.starts,
            "replay_megabytes": replay.megabytes,
            "search_value": float(values.mean()) if len(values) else None,
            "search_depth": float(depths.mean()) if len(depths) else None,
        }
        return Lesson(updates * settings.minibatch, updates, metrics)

    def weights(self) -> State:
        return {**self._agent.state(), "temperature": self._temperature(self._steps)}

    def state(self) -> State:
        return {
            "optimiser": self._optimiser.state(),
            "generator": self._generator.bit_generator.state,
            "target": self._target.agent.state(),
            "replay": self._replay.state(),
            "reward_weights": self._reward_weights,
            "symmetries": self._symmetries,
            "outliers": self._outliers.state(),
            "counts": [self._steps, self._played, self._updates, self._earned],
        }

    def restore(self, weights: State, state: State) -> None:
        if weights["kind"] != KIND or weights["design"]["dynamics"] != self.settings.dynamics:
            raise UsageError(
                "The agent to start from must come from the same algorithm. Go on from a policy or "
                "a clone with `ppo`."
            )
        require_alike(group_of(weights), self._agent.group)
        self._agent.restore(weights)
        self._target.agent.restore(state["target"])
        self._optimiser.restore(state["optimiser"])
        self._generator.bit_generator.state = state["generator"]
        self._replay = self._new_replay(self.settings)
        self._replay.restore(state["replay"])
        self._reward_weights = dict(state.get("reward_weights", self.settings.reward_weights))
        self._symmetries = state["symmetries"] and tuple(state["symmetries"])
        self._outliers.restore(state.get("outliers"))
        self._steps, self._played, self._updates, self._earned = state["counts"]

    def summary(self) -> str:
        return summarise(self._guide.network, self._guide.network.fused)

    def _store(self, items: Episodes, where: Where) -> None:
        settings, guide = self.settings, self._guide
        # Not in `retune`, which may be a mere trial.
        self._replay = self._replay.within(settings.replay_games, settings.replay_megabytes)
        if not len(items.rows):
            return
        self._outliers.measure(guide.observations, items.rows["sight"]["view"], where)
        items.rows["rewards"] = self._outliers.clip_rewards(items.rows["rewards"], where)
        # An outlier does not widen the support. Its targets stop at the last atom.
        rewards = self._outliers.accepted_rewards(items.rows["rewards"])
        if not guide.support.fitted and rewards.any():
            guide.support = value_range.first_support(
                items, rewards, settings.bins, settings.gamma, settings.max_value
            )
        elif settings.max_value is None:
            guide.support = value_range.widened(guide.support, items, rewards, settings.gamma)
        elif guide.support.fitted:  # It may be another run's, or from before a change of setting.
            guide.support = guide.support._replace(reach=settings.max_value)
        if not settings.priority_power:
            self._replay.level()
        self._replay.add(items, self._generator, settings.admit)

    def _review(self, last: Unrolls, clipped_share: float) -> None:
        """After an iteration's updates, check the network, and that its values have room."""
        settings, guide = self.settings, self._guide
        if not all(np.isfinite(a).all() for a in guide.glance(last.rows["sight"][:8, 0])):
            raise DivergedError("the network's output")
        if settings.max_value is None:
            rewards = self._outliers.accepted_rewards(last.rows["rewards"])
            guide.support = value_range.outgrown(
                guide.support, clipped_share, rewards, settings.gamma
            )

    def _write_back(self, actor_task: ReanalyseTask) -> int:
        if actor_task.rows is None or actor_task.numbers is None:
            return 0
        self._replay.revise(
            actor_task.numbers, policy=actor_task.rows["policy"], values=actor_task.rows["values"]
        )
        return len(actor_task.rows)

    def _draw(self) -> Unrolls:
        settings, generator = self.settings, self._generator
        drawn = self._replay.draw(settings.minibatch, generator, settings.priority_correction)
        batch = unrolled(self._replay, *drawn, settings.unroll, settings.td_steps, settings.gamma)
        if settings.symmetries and self._symmetries is not None:
            turn(batch, self._symmetries, generator)
        return batch

    def _moves(self) -> Iterator[tuple[Inputs, Inputs]]:
        for _ in range(-(-_PRIMING_MOVES // self.settings.minibatch)):
            batch = self._draw()
            sights = batch.rows["sight"][batch.real[:, 1]]
            yield self._guide.inputs(sights[:, 0]), self._guide.inputs(sights[:, 1])

    def _update(self, batch: Unrolls, lr: float) -> dict[str, float]:
        settings, guide, size = self.settings, self._guide, len(batch.rows)
        value, outcome = settings.value_weight, settings.outcome_weight
        weights = 1, value, outcome, outcome, settings.consistency_weight  # As in `Losses`.

        def work(starts: slice) -> tuple[Sequence[torch.Tensor | None], Array, Array]:
            terms, values = losses(guide, batch.take(starts), settings.consistency_weight > 0)
            each = torch.stack(terms) / size
            found = self._optimiser.grads(each @ each.new_tensor(weights))
            return found, each.numpy(force=True), values

        # Whether to halve depends on sizes alone, so every machine adds the same terms in order.
        half = size // 2 * guide.is_worth_a_thread(batch.rows.size // 4)
        parts = side_by_side(work, [slice(half), slice(half, None)] if half else [slice(None)])
        gradients, terms, values = zip(*parts, strict=True)
        self._optimiser.set_gradient(gradients)
        norm = self._optimiser.step(
            lr, settings.max_grad_norm, settings.momentum, settings.weight_decay
        )
        self._updates += 1

        targets = batch.values()
        if settings.priority_power:
            own = targets[np.arange(size), 0, batch.rows["sight"]["seat"][:, 0]]
            errors = np.abs(np.concatenate(values) - own) / guide.support.unit + _MIN_PRIORITY
            self._replay.prioritise(batch.numbers, errors**settings.priority_power)
        return {
            **dict(zip(Losses._fields, np.sum(terms, axis=0).tolist(), strict=True)),
            "grad_norm": norm,
            "clipped_share": float(np.mean(np.abs(targets) > guide.support.reach * 1.001)),
            "reanalysed_share": batch.reanalysed / max(int(batch.valued.sum()), 1),
            "researched_share": batch.researched / size,
        }

    def _brief(self, share: float) -> ReanalyseConfig:
        return ReanalyseConfig(self.settings.reanalyse_values, share, self.settings.style())

    def _temperature(self, steps: int) -> float:
        return scheduled(self.settings.temperature, steps, self.settings.schedule_steps)

    def _new_replay(self, settings: MuZeroSettings | AlphaZeroSettings) -> ReplayBuffer:
        self._require_room(settings)
        return ReplayBuffer(self._kind, settings.replay_games, settings.replay_megabytes)

    def _require_room(self, settings: MuZeroSettings | AlphaZeroSettings) -> None:
        piece = settings.sequence + settings.unroll + settings.td_steps + 1
        needed = max(settings.replay_fill, piece)
        require_capacity(self._kind, settings.replay_megabytes, needed, "sequence")
        size = 2 * self._kind.itemsize + 4 * self._guide.network.state_size
        size *= settings.minibatch * (settings.unroll + 1)
        require_memory(Need("A minibatch", size, "Lower `minibatch`."))
