"""QMIX (Rashid et al., 2018), with VDN (Sunehag et al., 2018) and independent Q-learning.

Each member gives every action a utility, from its own observations. A mixer turns the utilities of
the chosen actions into the team's value, which learns from a replay of whole episodes. The mixer
reads the global state, but never falls as a utility rises, so members that each take their own best
action take the team's.

Departures from the paper:
- Targets are Peng's Q(λ), with double Q-learning, and the optimiser is Adam (Hu et al., 2021).
- One hypernetwork with a hidden layer gives all of the mixer's weights.
- A member that is dead, absent or waiting for its turn adds nothing to the mix.
- A network is not told its own last action.
- Values are learned in units of the returns' size, so no setting depends on the rewards' scale.
- Each member also learns the team's best value from its own observation, for `agent.value`.

QMIX's settings.

Replayed items, as a member's network reads them.

How far a team's values are from their targets.

Keeps the replay, and trains the members and their mixer on it at a set ratio to play.
"""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from randori.agents import saving
from randori.agents.multi_policy import joined
from randori.agents.policy import Policy
from randori.agents.policy_agent import PolicyAgent
from randori.agents.q_agent import QAgent
from randori.algorithms.qmix_mixer import Team, require_discrete
from randori.base.conditions import Condition, condition
from randori.base.errors import DivergedError
from randori.base.memory import Need
from randori.base.setting_types import (
    ANY_CASE,
    NONE_AS_WORD,
    Megabytes,
    Positive,
    PositiveOrNone,
    PositiveSchedule,
    Share,
    Whole,
    Widths,
    split_decimals,
)
from randori.base.threads import side_by_side
from randori.base.types import Array, State
from randori.buffers.replay import Episodes, ReplayBuffer, require_capacity
from randori.buffers.sequences import Sequences
from randori.buffers.team_steps import (
    TeamSteps,
    TeamStepWriter,
    closing_rows,
    lambda_returns,
    lives,
    paid,
    require_room,
    row_type,
)
from randori.collect.actor import Context, PolicyActor
from randori.envs.env import Env, EnvSpec
from randori.learning import memory_estimates
from randori.learning.central_critic import global_state_spec
from randori.learning.factory import actor_for, allow_fusing, restore_policies, threads_for
from randori.learning.outliers import OutlierGuard, Where, near_step
from randori.learning.settings import Activation, Memory, TeamSettings
from randori.maths.losses import half_squared_error
from randori.maths.rng import Purpose, derive
from randori.maths.sampling import best_of
from randori.maths.schedules import scheduled
from randori.maths.statistics import Moments
from randori.nets.network import Inputs, summarise
from randori.nets.optimisers import Adam
from randori.toolkit import Algorithm, Lesson

_default = TeamSettings._with_default
_Chances = Annotated[
    tuple[Share, ...], Field(min_length=1, max_length=100), BeforeValidator(split_decimals)
]


class QMIXSettings(TeamSettings):
    """What QMIX adds to the settings of any agent, and the defaults that it changes."""

    fixed: ClassVar[tuple[str, ...]] = (
        *TeamSettings.fixed,
        *("global_state", "mixer", "mixer_size", "hyper_hidden"),
    )
    acting: ClassVar[tuple[str, ...]] = (*TeamSettings.acting, "sequence")
    conditions: ClassVar[tuple[Condition, ...]] = (
        condition(
            "mixer_size hyper_hidden global_state", "`mixer` = qmix", lambda s, _: s.mixer == "qmix"
        ),
    )

    envs: Whole = _default("envs", 32)
    rollout: Whole = _default("rollout", 32)
    lr: PositiveSchedule = _default("lr", (2e-3, 3e-4))
    max_grad_norm: PositiveOrNone = _default("max_grad_norm", 10.0)
    hidden: Widths = _default("hidden", (64,))
    activation: Activation = _default("activation", "relu")
    shared_network: bool = _default("shared_network", True)
    memory: Memory = _default("memory", "gru")
    sequence: Whole = Field(
        64, ge=1, le=10_000, description="A longer episode is replayed in pieces of this length."
    )

    mixer: Annotated[Literal["qmix", "vdn", "none"], ANY_CASE, NONE_AS_WORD] = Field(
        "qmix", description="qmix, vdn for a plain sum, or none for independent learners."
    )
    mixer_size: Whole = Field(32, ge=1, le=1024, description="Width of the mixer's hidden layer.")
    hyper_hidden: Widths = Field((64,), description="Widths of the hypernetwork's layers.")
    epsilon: _Chances = Field(
        (1.0, 0.1, *[0.05] * 7), description="The chance of a random action; a schedule."
    )
    trace_lambda: Share = Field(0.5, description="TD(λ)'s weight on real rewards over values.")
    double_q: bool = Field(True, description="Choose a target's actions with the live network.")
    target_updates: Whole = Field(
        50, ge=1, description="Updates between copies to the target network."
    )
    updates_per_step: Annotated[Positive, Field(le=1000)] = Field(
        0.01, description="Gradient steps for each step of play."
    )
    minibatch: Whole = Field(32, ge=1, le=65_536, description="Sequences in one gradient step.")
    replay_games: Whole = Field(
        5000, ge=1, description="Latest episodes, or pieces of long ones, that the replay keeps."
    )
    replay_megabytes: Megabytes = Field(512, description="The replay's greatest size, in MiB.")
    replay_fill: Whole = Field(
        1000, ge=1, description="Steps in the replay before learning begins."
    )

    def memory_needs(self, layout: EnvSpec) -> list[Need]:
        copies = memory_estimates.TRAINED_COPIES + 4  # The target network's too.
        needs = [
            self._networks_need(layout, copies),
            memory_estimates.replay_need(self.replay_megabytes),
        ]
        step_bytes = stored_bytes = 0
        for group in self._trained_groups(layout):
            seats = len(group.seats)
            step_bytes += seats * self._network_size(group).gradient_bytes
            stored_bytes += seats * (self._view(group).bytes + sum(group.actions.choices))
        if self.mixer == "qmix":
            outputs = (layout.seats + 2) * self.mixer_size
            mixer = self._state_network_size(layout, self.hyper_hidden, outputs)
            needs.append(
                memory_estimates.weights_need("a mixer", mixer.weights, "`hyper_hidden`", copies)
            )
            step_bytes += mixer.gradient_bytes
        rows = self.minibatch * (self.sequence + 1)
        held = 2 * self.envs * (self.sequence + self.rollout)
        return [
            *needs,
            memory_estimates.minibatch_need(rows, step_bytes, "`minibatch` or `sequence`"),
            Need("The episodes in progress", held * stored_bytes, "Lower `envs` or `sequence`."),
        ]


class Decisions(NamedTuple):
    """All that one policy decided in some items, packed with a sequence for each life in each."""

    inputs: Inputs
    rows: Array  # [decision] of the items
    slots: Array  # [decision] among all the policies' slots
    masks: Array  # [decision, action]
    columns: Array  # [decision, part] of the outputs that were chosen

    @classmethod
    def of(cls, items: Episodes, number: int, agent: PolicyAgent, first_slot: int) -> Self | None:
        """Those of the policy with this `number`, if it made any."""
        members, (rows, slots, begins) = items.rows[str(number)], lives(items, number)
        if len(rows) == 0:
            return None
        starts = np.flatnonzero(begins)
        sequences = Sequences(starts, np.diff(starts, append=len(rows)))
        order, counts = sequences.packed(np.arange(len(starts)))
        at = rows, slots = rows[order], slots[order]
        memory = members["memory"][rows[: counts[0]], slots[: counts[0]]]
        read = agent.inputs(members["view"][at], memory, members["seat"][at])
        inputs = Inputs(read.numbers, read.images, memory, counts)
        columns = members["samples"][at].astype(np.int64) + agent.head.edges[:-1]
        return cls(inputs, rows, first_slot + slots, members["mask"][at], columns)


_OWN_VALUE_WEIGHT = 0.1


class LossInfo(NamedTuple):
    """Means over some items. The last two are in reward units."""

    td_loss: float
    value_loss: float  # Of the members' own estimates.
    q_mean: float
    target_mean: float


def loss_and_terms(
    team: Team, lagged: Team, items: Episodes, settings: QMIXSettings
) -> tuple[Tensor, LossInfo]:
    """The loss on `items`, with targets from the `lagged` copy of `team`."""
    tensor, unit = team.agents[0].network.tensor, float(team.agents[0].returns.scale[0])
    every = {
        number: decisions
        for number, (agent, span) in enumerate(zip(team.agents, team.slots.spans, strict=True))
        if (decisions := Decisions.of(items, number, agent, span.start)) is not None
    }
    rows = np.concatenate([each.rows for each in every.values()])
    places = rows * team.slots.count + np.concatenate([each.slots for each in every.values()])
    states = None if team.mixer is None else team.mixer.inputs(items.rows["state"])
    where = tensor(places), len(items.rows), states

    chosen, best, own_values = [], [], []
    for number, each in every.items():
        utilities, values, _ = team.agents[number].network(each.inputs)
        chosen.append(utilities.gather(1, tensor(each.columns)).sum(dim=1))
        own_values.append(values)
        with torch.no_grad():
            old = lagged.agents[number].network(each.inputs).policy
            chooser = (utilities if settings.double_q else old).numpy(force=True)
            columns = best_of(chooser, each.masks, team.agents[number].head.edges)
            best.append(old.gather(1, tensor(columns)).sum(dim=1))
    with torch.no_grad():
        ahead = lagged.values(best, *where).numpy(force=True)

    present = np.ones(ahead.shape, bool)
    if ahead.shape[1] > 1:  # Each member estimates the same return, so one can stand for another.
        present = np.bincount(places, minlength=ahead.size).reshape(ahead.shape) > 0
        ahead = np.where(present, ahead, ahead.mean(axis=1, where=present, keepdims=True))
    rewards = paid(items, settings.max_reward) / unit
    trace = settings.gamma, settings.trace_lambda
    targets = np.stack([lambda_returns(items, rewards, a, *trace) for a in ahead.T], axis=1)
    targets, real = targets.astype(np.float32), ~closing_rows(items)

    taught, acted = np.flatnonzero(present & real[:, None]), np.flatnonzero(real[rows])
    predictions, aims = team.values(chosen, *where).ravel()[tensor(taught)], targets.take(taught)
    td_loss = half_squared_error(predictions=predictions, targets=tensor(aims))
    value_loss = half_squared_error(
        predictions=torch.cat(own_values)[tensor(acted)],
        targets=tensor(ahead.mean(axis=1)[rows[acted]]),  # Of the best actions, not those taken.
    )
    means = predictions.mean().item() * unit, float(aims.mean()) * unit
    terms = LossInfo(td_loss.item(), value_loss.item(), *means)
    return td_loss + _OWN_VALUE_WEIGHT * value_loss, terms


_WORTH_A_THREAD = 512  # Decisions in a minibatch.


class QMIXLearner:
    """Each step of play earns `updates_per_step` updates, to be made once the replay has filled."""

    def __init__(
        self, layout: EnvSpec, settings: QMIXSettings, seed: int, device: torch.device
    ) -> None:
        self._team, self._target = (Team(layout, settings, seed).to(device) for _ in range(2))
        self._target.requires_grad_(False)
        self._optimiser = Adam(self._team.parameters())
        self._generator = np.random.default_rng(derive(seed, Purpose.LEARNER))
        self._kind = row_type(self._team.agents, self._team.slots, self._team.state_spec)
        self.retune(settings)
        self._replay = ReplayBuffer(self._kind, *self._replay_limits)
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
        self._store(Episodes.join([each.items for each in experiences]), near_step(steps))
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
        names = [*LossInfo._fields, "grad_norm"]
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
        first, *_ = restore_policies(self._team.agents, weights)
        if self._team.mixer is not None:
            self._team.mixer.restore(first["aid"])
        saving.load_weights(self._target, state["target"], None)
        self._optimiser.restore(state["optimiser"])
        self._generator.bit_generator.state = state["generator"]
        self._replay = ReplayBuffer(self._kind, *self._replay_limits)
        self._replay.restore(state["replay"])
        self._reward_weights = dict(state.get("reward_weights", self.settings.reward_weights))
        self._outliers.restore(state.get("outliers"))
        self._steps, self._updates, self._earned = state["counts"]

    def summary(self) -> str:
        return summarise(self._team, self._is_fused)

    def _store(self, items: Episodes, where: Where) -> None:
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

    def _update(self, items: Episodes, lr: float) -> list[float]:
        """Take one step, and return its terms and then its gradient's norm."""

        def work(part: Episodes) -> tuple[Sequence[Tensor | None], Array]:
            share = len(part.rows) / len(items.rows)
            loss, terms = loss_and_terms(self._team, self._target, part, self.settings)
            return self._optimiser.grads(loss * share), np.array(terms) * share

        # Whether to halve depends on sizes alone, so every machine adds the same terms in order.
        large = len(items.rows) * self._team.slots.count >= _WORTH_A_THREAD
        halved = large and self._is_fused and len(items.lengths) > 1
        parts = items.halves() if halved else [items]
        gradients, terms = zip(*side_by_side(work, parts), strict=True)
        self._optimiser.set_gradient(gradients)
        self._updates += 1
        return [*np.sum(terms, axis=0), self._optimiser.step(lr, self.settings.max_grad_norm)]

    def _decisions(self, items: Episodes) -> int:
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


def _actor(env: Env, settings: QMIXSettings, context: Context) -> PolicyActor:
    def writer(layout: EnvSpec, policies: Sequence[Policy]) -> TeamStepWriter:
        require_discrete(policies)
        return TeamStepWriter(
            env, layout, policies, global_state_spec(layout, settings), settings.sequence
        )

    return actor_for(QAgent, env, settings, context, writer)


QMIX = Algorithm(
    "Q-learning for a team, through a monotonic mixer.", QMIXSettings, QMIXLearner, _actor
)
