"""Keeps the replay, and trains the members and their mixer on it at a set ratio to play."""

import collections
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from randori.algorithms.qmix.mixer import Mixer
from randori.algorithms.qmix.settings import QMIXSettings
from randori.algorithms.qmix.targets import Decisions, closing_rows, lambda_returns
from randori.base.errors import DivergedError, UsageError
from randori.base.types import Array, State
from randori.envs import spaces
from randori.envs.shape import Layout
from randori.envs.teams import Slots
from randori.experience.replay import Items, Replay, require_capacity
from randori.experience.team_steps import TeamSteps, require_room, row_type
from randori.maths.losses import half_squared_error
from randori.maths.sampling import best_of
from randori.maths.schedules import scheduled
from randori.maths.statistics import Moments
from randori.maths.streams import Purpose, derive
from randori.nets.network import Inputs, Outputs, summarise
from randori.nets.optimisers import Adam
from randori.players import saving
from randori.players.policy import Policy
from randori.players.squad import joined
from randori.players.value_agent import ValueAgent
from randori.toolkit import Lesson
from randori.toolkit.agents import adopt, allow_fusing, newborn, policy_groups, threads_for
from randori.toolkit.central import overview_for

_OWN_VALUE_WEIGHT = 0.1
_METRICS = "td_loss", "value_loss", "q_mean", "target_mean", "grad_norm"


class Team(nn.Module):
    """The members' networks, and any mixer."""

    def __init__(self, layout: Layout, settings: QMIXSettings, seed: int) -> None:
        super().__init__()
        groups = policy_groups(layout, settings)
        self.agents = [
            newborn(ValueAgent, layout, group, settings, derive(seed, Purpose.NETWORK, number))
            for number, group in enumerate(groups)
        ]
        self.networks = nn.ModuleList(agent.network for agent in self.agents)
        self.slots, self.overview = Slots(layout, groups), overview_for(layout, settings)
        self.summed, self.mixer = settings.mixer == "vdn", None
        if settings.mixer == "qmix":
            form = settings.mixer_size, settings.hyper_hidden, settings.normalise_observations
            self.mixer = Mixer(self.overview, self.slots.count, *form)
            self.mixer.initialise(np.random.default_rng(derive(seed, Purpose.NETWORK)))

    def read(self, every: Sequence[tuple[int, Decisions]]) -> list[Outputs]:
        """Each policy's outputs for its decisions."""
        return [self.agents[number].network(each.inputs) for number, each in every]

    def values(
        self, utilities: Sequence[Tensor], places: Tensor, rows: int, states: Inputs | None
    ) -> Tensor:
        """The team's value [row, 1], or with no mixer each member's own [row, slot].

        `utilities` are each policy's [decision], and `places` are theirs in flat [row, slot].
        """
        flat = torch.cat(list(utilities))
        each = flat.new_zeros(rows * self.slots.count).index_put((places,), flat).view(rows, -1)
        if self.mixer is not None and states is not None:
            return self.mixer.mix(each, states)[:, None]
        return each.sum(dim=1, keepdim=True) if self.summed else each


class QMIXLearner:
    """Each step of play earns `updates_per_step` updates, to be made once the replay has filled."""

    def __init__(
        self, layout: Layout, settings: QMIXSettings, seed: int, device: torch.device
    ) -> None:
        self._team, self._target = (Team(layout, settings, seed).to(device) for _ in range(2))
        require_discrete(self._team.agents)
        self._target.requires_grad_(False)
        self._optimiser = Adam(self._team.parameters())
        self._generator = np.random.default_rng(derive(seed, Purpose.LEARNER))
        self._kind = row_type(self._team.agents, self._team.slots, self._team.overview)
        self.retune(settings)
        self._replay = Replay(self._kind, *_limits(settings))
        self._steps = self._updates = 0
        self._earned = 0.0  # Updates that are still to be made.

    def retune(self, settings: QMIXSettings) -> None:
        self._require_room(settings)
        self.settings = settings
        for team in (self._team, self._target):
            allow_fusing(team, settings.fused)
        self.threads = 1 if all(map(threads_for, self._team.agents)) else None

    def learn(self, experiences: Sequence[TeamSteps], steps: int) -> Lesson:
        settings, played = self.settings, sum(each.steps for each in experiences)
        self._steps = steps + played
        self._store(Items.join([each.items for each in experiences]))
        replay, lr = self._replay, scheduled(settings.lr, steps, settings.schedule_steps)
        # A window that has begun to drop episodes will never be fuller.
        ready = replay.end >= settings.replay_fill or replay.first
        self._earned += settings.updates_per_step * played
        updates = int(self._earned + 1e-6) if ready and replay.starts else 0
        totals: collections.Counter[str] = collections.Counter()
        for _ in range(updates):
            if self._updates % settings.target_updates == 0:
                self._target.load_state_dict(self._team.state_dict())
            totals.update(self._update(replay.draw_items(settings.minibatch, self._generator), lr))
        self._earned -= updates
        if not all(each.isfinite().all() for each in self._team.parameters()):
            raise DivergedError("the network's output")
        metrics = {
            **{name: totals[name] / updates if updates else None for name in _METRICS},
            "lr": lr,
            "epsilon": self._epsilon(steps),
            "replay_games": replay.items,
            "replay_steps": replay.end - replay.first,
            "replay_megabytes": replay.bytes / 2**20,
        }
        return Lesson(totals["decisions"], updates, metrics)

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
            "counts": [self._steps, self._updates, self._earned],
        }

    def restore(self, weights: State, state: State) -> None:
        first, *_ = adopt(self._team.agents, weights)
        if self._team.mixer is not None:
            self._team.mixer.restore(first["aid"])
        saving.load_weights(self._target, state["target"], None)
        self._optimiser.restore(state["optimiser"])
        self._generator.bit_generator.state = state["generator"]
        self._replay = Replay(self._kind, *_limits(self.settings))
        self._replay.restore(state["replay"])
        self._steps, self._updates, self._earned = state["counts"]

    def summary(self) -> str:
        return summarise(self._team, all(agent.network.fused for agent in self._team.agents))

    def _store(self, items: Items) -> None:
        self._replay = self._replay.within(*_limits(self.settings))
        if not len(items.rows):
            return
        team, zeros = self._team, np.zeros(len(items.rows))
        if team.mixer is not None:
            team.mixer.codec.measure(items.rows["state"])
        # The unit of values is the size of the returns that were really paid. It has no mean, since
        # nothing follows an episode's end in any unit.
        paid = lambda_returns(items, self._rewards(items), zeros, self.settings.gamma, 1)
        size = Moments(len(paid), np.zeros(1), np.square(paid).mean(keepdims=True))
        for number, agent in enumerate(team.agents):
            members = items.rows[str(number)]
            if members["acting"].any():
                agent.observations.measure(members["view"][members["acting"]])
            agent.returns = agent.returns.merge(size)
        self._replay.add(items, self._generator)

    def _rewards(self, items: Items) -> Array:
        most = self.settings.max_reward
        return items.rows["reward"] if most is None else items.rows["reward"].clip(-most, most)

    def _update(self, items: Items, lr: float) -> dict[str, float]:
        self._optimiser.zero_gradient()
        loss, metrics = self.loss(items)
        loss.backward()
        self._updates += 1
        return metrics | {"grad_norm": self._optimiser.step(lr, self.settings.max_grad_norm)}

    def loss(self, items: Items) -> tuple[Tensor, dict[str, float]]:
        """The loss on `items`, and what went into it."""
        settings, team, rows = self.settings, self._team, len(items.rows)
        tensor, unit = team.agents[0].network.tensor, float(team.agents[0].returns.scale[0])
        found = (
            (number, Decisions.of(items, number, agent, span.start))
            for number, (agent, span) in enumerate(zip(team.agents, team.slots.spans, strict=True))
        )
        every = [(number, each) for number, each in found if each is not None]
        owners = np.concatenate([each.rows for _, each in every])
        places = owners * team.slots.count + np.concatenate([each.slots for _, each in every])
        states = None if team.mixer is None else team.mixer.inputs(items.rows["state"])
        where = tensor(places), rows, states

        live = team.read(every)
        chosen = [
            outputs.policy.gather(1, tensor(each.columns)).sum(dim=1)
            for outputs, (_, each) in zip(live, every, strict=True)
        ]
        values = team.values(chosen, *where)

        with torch.no_grad():
            best = []
            for own, lagged, (number, each) in zip(
                live, self._target.read(every), every, strict=True
            ):
                chooser = (own if settings.double_q else lagged).policy.numpy(force=True)
                columns = best_of(chooser, each.masks, team.agents[number].head.edges)
                best.append(lagged.policy.gather(1, tensor(columns)).sum(dim=1))
            ahead = self._target.values(best, *where).numpy(force=True)

        present = np.ones(ahead.shape, bool)
        if (
            ahead.shape[1] > 1
        ):  # Each member estimates the same return, so one can stand for another.
            present = np.bincount(places, minlength=ahead.size).reshape(ahead.shape) > 0
            ahead = np.where(present, ahead, ahead.mean(axis=1, where=present, keepdims=True))
        rewards, trace = self._rewards(items) / unit, (settings.gamma, settings.trace_lambda)
        targets = np.stack([lambda_returns(items, rewards, a, *trace) for a in ahead.T], axis=1)

        real = ~closing_rows(items)
        taught, acted = np.flatnonzero(present & real[:, None]), np.flatnonzero(real[owners])
        aims = targets.ravel()[taught].astype(np.float32)
        predictions = values.ravel()[tensor(taught)]
        td_loss = half_squared_error(predictions=predictions, targets=tensor(aims))
        value_loss = half_squared_error(
            predictions=torch.cat([outputs.values for outputs in live])[tensor(acted)],
            targets=tensor(targets.mean(axis=1)[owners[acted]].astype(np.float32)),
        )
        return td_loss + _OWN_VALUE_WEIGHT * value_loss, {
            "td_loss": td_loss.item(),
            "value_loss": value_loss.item(),
            "q_mean": predictions.mean().item() * unit,
            "target_mean": float(aims.mean()) * unit,
            "decisions": len(acted),
        }

    def _epsilon(self, steps: int) -> float:
        return scheduled(self.settings.epsilon, steps, self.settings.schedule_steps)

    def _require_room(self, settings: QMIXSettings) -> None:
        needed = max(settings.replay_fill, settings.sequence + 1)
        require_capacity(self._kind, settings.replay_megabytes, needed)
        require_room(self._kind, 4 * settings.minibatch, settings.sequence, "`minibatch`")


def require_discrete(policies: Sequence[Policy]) -> None:
    """Refuse actions that cannot be listed."""
    for policy in policies:
        if policy.actions.gaussians:
            raise UsageError(
                f"`qmix` needs discrete actions, and seat {policy.group.seats[0]} has continuous "
                f"ones: {spaces.show(policy.group.action_space)}. Use `mappo`."
            )


def _limits(settings: QMIXSettings) -> tuple[int, int]:
    return settings.replay_games, int(settings.replay_megabytes * 2**20)
