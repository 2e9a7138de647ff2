"""Keeps the replay, and trains the members and their mixer on it at a set ratio to play."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from randori.algorithms.qmix.loss import Terms, loss_and_terms
from randori.algorithms.qmix.settings import QMIXSettings
from randori.algorithms.qmix.team import Team
from randori.base.errors import DivergedError
from randori.base.threads import side_by_side
from randori.base.types import Array, State
from randori.envs.shape import Layout
from randori.experience.outliers import OutlierGuard, Where, near_step
from randori.experience.replay import Items, Replay, require_capacity
from randori.experience.team_steps import (
    TeamSteps,
    closing_rows,
    lambda_returns,
    paid,
    require_room,
    row_type,
)
from randori.maths.schedules import scheduled
from randori.maths.statistics import Moments
from randori.maths.streams import Purpose, derive
from randori.nets.network import summarise
from randori.nets.optimisers import Adam
from randori.players import saving
from randori.players.squad import joined
from randori.toolkit import Lesson
from randori.toolkit.agents import adopt, allow_fusing, threads_for

_WORTH_A_THREAD = 512  # Decisions in a minibatch.


class QMIXLearner:
    """Each step of play earns `updates_per_step` updates, to be made once the replay has filled."""

    def __init__(
        self, layout: Layout, settings: QMIXSettings, seed: int, device: torch.device
    ) -> None:
        self._team, self._target = (Team(layout, settings, seed).to(device) for _ in range(2))
        self._target.requires_grad_(False)
        self._optimiser = Adam(self._team.parameters())
        self._generator = np.random.default_rng(derive(seed, Purpose.LEARNER))
        self._kind = row_type(self._team.agents, self._team.slots, self._team.overview)
        self.retune(settings)
        self._replay = Replay(self._kind, *self._replay_limits)
        self._outliers = OutlierGuard(layout.seats)
        self._steps = self._updates = 0
        self._earned = 0.0  # Updates that are still to be made.
        self._reward_weights = dict(settings.reward_weights)  # Of the rewards in the replay.

    def retune(self, settings: QMIXSettings) -> None:
        self._require_room(settings)
        self.settings = settings
        for team in (self._team, self._target):
            allow_fusing(team, settings.fused)
        self.threads = 1 if all(map(threads_for, self._team.agents)) else None

    def begin_task(self) -> None:
        """Drop the replay, and the updates that it earned. The unit of values is measured again."""
        self._replay.begin_task()
        self._outliers.forget_ranges()
        self._earned, self._reward_weights = 0.0, dict(self.settings.reward_weights)

    def learn(self, experiences: Sequence[TeamSteps], steps: int) -> Lesson:
        settings, played = self.settings, sum(each.steps for each in experiences)
        if (
            settings.reward_weights != self._reward_weights
        ):  # Not in `retune`, which may be a trial.
            self.begin_task()
        self._steps = steps + played
        self._store(Items.join([each.items for each in experiences]), near_step(steps))
        replay, lr = self._replay, scheduled(settings.lr, steps, settings.schedule_steps)
        # A window that has begun to drop episodes will never be fuller.
        overflowed = replay.first > replay.task_from
        ready = replay.end - replay.first >= settings.replay_fill or self._updates or overflowed
        self._earned += settings.updates_per_step * played
        updates = int(self._earned + 1e-6) if ready and replay.starts else 0
        found, decisions = [], 0
        for _ in range(updates):
            if self._updates % settings.target_updates == 0:
                self._target.load_state_dict(self._team.state_dict())
            items = replay.draw_items(settings.minibatch, self._generator)
            found.append(self._update(items, lr))
            decisions += self._decisions(items)
        self._earned -= updates
        if not all(each.isfinite().all() for each in self._team.parameters()):
            raise DivergedError("the network's output")
        names = [*Terms._fields, "grad_norm"]
        means = np.mean(found, axis=0).tolist() if found else [None] * len(names)
        metrics = {
            **dict(zip(names, means, strict=True)),
            "lr": lr,
            "epsilon": self._epsilon(steps),
            "replay_games": replay.items,
            "replay_steps": replay.end - replay.first,
            "replay_megabytes": replay.megabytes,
        }
        return Lesson(decisions, updates, metrics)

    def weights(self) -> State:
        mixer, epsilon = self._team.mixer, self._epsilon(self._steps)
        first, *others = (agent.state() | {"epsilon": epsilon} for agent in self._team.agents)
        return joined([first | {"aid": mixer and mixer.state()}, *others])

    def state(self) -> State:
        return {
            "optimiser": self._optimiser.state(),
            "generator": self._generator.bit_generator.state,
            "target": saving.weights_of(self._target),
            "replay": self._replay.state(),
            "reward_weights": self._reward_weights,
            "outliers": self._outliers.state(),
            "counts": [self._steps, self._updates, self._earned],
        }

    def restore(self, weights: State, state: State) -> None:
        first, *_ = adopt(self._team.agents, weights)
        if self._team.mixer is not None:
            self._team.mixer.restore(first["aid"])
        saving.load_weights(self._target, state["target"], None)
        self._optimiser.restore(state["optimiser"])
        self._generator.bit_generator.state = state["generator"]
        self._replay = Replay(self._kind, *self._replay_limits)
        self._replay.restore(state["replay"])
        self._reward_weights = dict(state.get("reward_weights", self.settings.reward_weights))
        self._outliers.restore(state.get("outliers"))
        self._steps, self._updates, self._earned = state["counts"]

    def summary(self) -> str:
        return summarise(self._team, self._is_fused)

    def _store(self, items: Items, where: Where) -> None:
        self._replay = self._replay.within(*self._replay_limits)
        if not len(items.rows):
            return
        team, zeros = self._team, np.zeros(len(items.rows))
        if team.mixer is not None:
            self._outliers.measure(team.mixer.codec, items.rows["state"], where, "global state")
        given = paid(items, self.settings.max_reward)
        rewards = self._outliers.clip_rewards(given, where)
        items.rows["reward"][rewards != given] = rewards[rewards != given]
        # The unit of values is the size of the returns that were really paid. It has no mean, since
        # nothing follows an episode's end in any unit.
        returns = lambda_returns(items, rewards, zeros, self.settings.gamma, 1)
        size = Moments(len(returns), np.zeros(1), np.square(returns).mean(keepdims=True))
        for number, agent in enumerate(team.agents):
            members = items.rows[str(number)]
            if members["acting"].any():
                views = members["view"][members["acting"]]
                field = f"policy {number} observation" if len(team.agents) > 1 else "observation"
                self._outliers.measure(agent.observations, views, where, field)
            agent.returns = size if self._replay.awaits_new_task else agent.returns.merge(size)
        self._replay.add(items, self._generator)

    def _update(self, items: Items, lr: float) -> list[float]:
        """Take one step, and return its terms and then its gradient's norm."""

        def work(part: Items) -> tuple[Sequence[Tensor | None], Array]:
            share = len(part.rows) / len(items.rows)
            loss, terms = loss_and_terms(self._team, self._target, part, self.settings)
            return self._optimiser.slopes(loss * share), np.array(terms) * share

        # Whether to halve depends on sizes alone, so every machine adds the same terms in order.
        large = len(items.rows) * self._team.slots.count >= _WORTH_A_THREAD
        halved = large and self._is_fused and len(items.lengths) > 1
        parts = items.halves() if halved else [items]
        gradients, terms = zip(*side_by_side(work, parts), strict=True)
        self._optimiser.set_gradient(gradients)
        self._updates += 1
        return [*np.sum(terms, axis=0), self._optimiser.step(lr, self.settings.max_grad_norm)]

    def _decisions(self, items: Items) -> int:
        real, numbers = ~closing_rows(items), range(len(self._team.agents))
        return sum(int(items.rows[str(n)]["acting"][real].sum()) for n in numbers)

    @property
    def _replay_limits(self) -> tuple[int, float]:
        return self.settings.replay_games, self.settings.replay_megabytes

    @property
    def _is_fused(self) -> bool:
        return all(agent.network.fused for agent in self._team.agents)

    def _epsilon(self, steps: int) -> float:
        return scheduled(self.settings.epsilon, steps, self.settings.schedule_steps)

    def _require_room(self, settings: QMIXSettings) -> None:
        needed = max(settings.replay_fill, settings.sequence + 1)
        require_capacity(self._kind, settings.replay_megabytes, needed, "sequence")
        rows = 4 * settings.minibatch * (settings.sequence + 1)  # With what is made of them.
        require_room(self._kind, rows, "`minibatch` or `sequence`")
