"""QMIX (Rashid et al., 2018), with VDN (Sunehag et al., 2018) and independent Q-learning.

Each member of a team gives every action a Q-value, from its own observations. A mixer turns the
Q-values of the chosen actions into the team's, which learns from a replay buffer of whole episodes.
The mixer reads the global state, but never falls as a member's Q-value rises, so members that each
take their own best action take the team's. The networks are in `qmix_mixer.py`.

Departures from the paper:
- Targets are Peng's Q(λ), with double Q-learning, and the optimiser is Adam (Hu et al., 2021).
- One hypernetwork with a hidden layer gives all of the mixer's weights.
- A member that is dead, absent or waiting for its turn adds nothing to the mix.
- A network is not told its own last action.
- Values are learned in units of the returns' size, so no setting depends on the rewards' scale.
- Each member also learns the team's best value from its own observation, for `agent.value`.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from randori.agents import saving
from randori.agents.multi_policy import join_policies
from randori.agents.policy import Policy
from randori.agents.policy_agent import PolicyAgent
from randori.agents.q_agent import QAgent
from randori.algorithms.qmix_mixer import Mixer, Team
from randori.base.conditions import Condition, condition
from randori.base.errors import DivergedError, UsageError
from randori.base.memory import Need
from randori.base.setting_types import (
    ANY_CASE,
    NONE_AS_WORD,
    PositiveOrNone,
    PositiveSchedule,
    ProbabilitySchedule,
    Share,
    Whole,
    Widths,
)
from randori.base.task import Defaults, Task
from randori.base.threads import parallel_map
from randori.base.types import Array, State
from randori.buffers.replay import Episodes
from randori.buffers.sequences import Sequences
from randori.buffers.team_steps import (
    TeamSteps,
    TeamStepWriter,
    clipped_team_rewards,
    closing_rows,
    lambda_returns,
    member_trajectories,
    require_room,
    row_type,
)
from randori.collect.actor import Context, PolicyActor
from randori.envs import spaces
from randori.envs.env import Env, EnvSpec
from randori.envs.teams import Slots
from randori.learning import memory_estimates
from randori.learning.central_critic import global_state_spec
from randori.learning.defaults import team_discount
from randori.learning.factory import (
    allow_fusing,
    init_agent,
    make_policy_actor,
    policy_groups,
    restore_policies,
    torch_threads_for,
)
from randori.learning.off_policy import OffPolicyLearner, OffPolicySettings
from randori.learning.outliers import RowLocator, near_step
from randori.learning.settings import Activation, Memory, TeamSettings
from randori.maths.losses import half_squared_error
from randori.maths.rng import Purpose, derive
from randori.maths.sampling import masked_argmax
from randori.maths.schedules import scheduled
from randori.maths.statistics import Moments
from randori.nets.encoders import share_image_scaling
from randori.nets.network import Inputs, summarise
from randori.nets.optimisers import Adam
from randori.nets.precision import set_precision
from randori.toolkit import Algorithm, Lesson

_MEMBER_VALUE_WEIGHT = 0.1  # Of the loss on the members' own value estimates.
_MIN_DECISIONS_TO_SPLIT = 512  # A minibatch this large is halved between two threads.

_default = TeamSettings._with_default


class QMIXSettings(OffPolicySettings, TeamSettings):
    """QMIX's own settings, and the defaults that it changes."""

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
        64,
        ge=1,
        le=10_000,
        description=(
            "Sequence length: longer episodes are replayed in chunks of this many timesteps."
        ),
    )

    mixer: Annotated[Literal["qmix", "vdn", "none"], ANY_CASE, NONE_AS_WORD] = Field(
        "qmix",
        description="Mixing network: qmix, vdn (a plain sum) or none (independent Q-learning).",
    )
    mixer_size: Whole = Field(
        32,
        ge=1,
        le=1024,
        description="Hidden layer size (embedding dimension) of the mixing network.",
    )
    hyper_hidden: Widths = Field((64,), description="Hidden layer sizes of the hypernetwork.")
    epsilon: ProbabilitySchedule = Field(
        (1.0, 0.1, *[0.05] * 7),
        description="Exploration rate ε of the ε-greedy policy; a schedule.",
    )
    trace_lambda: Share = Field(
        0.5, description="λ of the TD(λ) targets; 0 gives one-step Q-learning."
    )
    double_q: bool = Field(
        True, description="Double Q-learning: the online network chooses the targets' actions."
    )
    minibatch: Whole = Field(
        32, ge=1, le=65_536, description="Minibatch size: sequences per gradient step."
    )

    def defaults_for(self, task: Task) -> Iterator[Defaults]:
        yield from super().defaults_for(task)
        if task.seats > 1:
            yield team_discount(task)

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
        held_rows = 2 * self.envs * (self.sequence + self.rollout)
        return [
            *needs,
            memory_estimates.minibatch_need(rows, step_bytes, "`minibatch` or `sequence`"),
            Need(
                "The episodes in progress", held_rows * stored_bytes, "Lower `envs` or `sequence`."
            ),
        ]


def build_team(env_spec: EnvSpec, settings: QMIXSettings, seed: int) -> Team:
    """A team with freshly initialised networks."""
    groups = policy_groups(env_spec, settings)
    agents = [
        init_agent(QAgent, env_spec, group, settings, derive(seed, Purpose.NETWORK, index))
        for index, group in enumerate(groups)
    ]
    _require_discrete(agents)
    slots = Slots(env_spec, groups)
    mixer = None
    if settings.mixer == "qmix":
        mixer = Mixer(
            global_state_spec(env_spec, settings),
            slots.count,
            settings.mixer_size,
            settings.hyper_hidden,
            settings.normalise_observations,
        )
        mixer.initialise(np.random.default_rng(derive(seed, Purpose.NETWORK)))
    return Team(agents, slots, mixer, summed=settings.mixer == "vdn")


class Decisions(NamedTuple):
    """One policy's decisions in a minibatch, packed as a sequence for each member's episode."""

    inputs: Inputs
    rows: Array  # [decision] of the minibatch
    slots: Array  # [decision] among all the policies' slots
    masks: Array  # [decision, action]
    actions: Array  # [decision, part] as columns of the network's output

    @classmethod
    def of(cls, batch: Episodes, policy: int, agent: PolicyAgent, first_slot: int) -> Self | None:
        """The decisions of the policy with this index, or None if it made none."""
        rows, slots, is_first = member_trajectories(batch, policy)
        if len(rows) == 0:
            return None
        starts = np.flatnonzero(is_first)
        sequences = Sequences(starts, np.diff(starts, append=len(rows)))
        order, batch_sizes = sequences.packed(np.arange(len(starts)))
        rows, slots = rows[order], slots[order]
        members, at = batch.rows[str(policy)], (rows, slots)
        hidden_state = members["memory"][rows[: batch_sizes[0]], slots[: batch_sizes[0]]]
        encoded = agent.inputs(members["view"][at], hidden_state, members["seat"][at])
        inputs = Inputs(encoded.features, encoded.images, hidden_state, batch_sizes)
        actions = members["samples"][at].astype(np.int64) + agent.head.edges[:-1]
        return cls(inputs, rows, first_slot + slots, members["mask"][at], actions)


class LossInfo(NamedTuple):
    """The terms of the loss, as means over a minibatch. The last two are in reward units."""

    td_loss: float
    value_loss: float  # Of the members' own estimates.
    q_mean: float
    target_mean: float


def qmix_loss(
    team: Team, target_team: Team, batch: Episodes, settings: QMIXSettings
) -> tuple[Tensor, LossInfo]:
    """The TD(λ) loss of the team's Q-values on `batch`, plus that of the members' own values."""
    tensor = team.agents[0].network.tensor
    value_unit = float(team.agents[0].returns.scale[0])
    by_policy = {}
    for policy, (agent, span) in enumerate(zip(team.agents, team.slots.spans, strict=True)):
        if (decisions := Decisions.of(batch, policy, agent, span.start)) is not None:
            by_policy[policy] = decisions
    rows = np.concatenate([each.rows for each in by_policy.values()])
    cells = rows * team.slots.count + np.concatenate([each.slots for each in by_policy.values()])
    states = None if team.mixer is None else team.mixer.inputs(batch.rows["state"])
    mixing = tensor(cells), len(batch.rows), states

    # Each member's Q-value of the action that it took, and the target network's of its best one.
    taken_qs, best_qs, member_values = [], [], []
    for policy, decisions in by_policy.items():
        agent = team.agents[policy]
        q_values, values, _ = agent.network(decisions.inputs)
        taken_qs.append(q_values.gather(1, tensor(decisions.actions)).sum(dim=1))
        member_values.append(values)
        with torch.no_grad():
            target_qs = target_team.agents[policy].network(decisions.inputs).policy
            selector = (q_values if settings.double_q else target_qs).numpy(force=True)
            best_actions = masked_argmax(selector, decisions.masks, agent.head.edges)
            best_qs.append(target_qs.gather(1, tensor(best_actions)).sum(dim=1))
    with torch.no_grad():
        best_values = target_team.q_values(best_qs, *mixing).numpy(force=True)

    # The targets [row, 1], or for independent learners [row, slot].
    is_present = np.ones(best_values.shape, bool)
    if best_values.shape[1] > 1:  # All estimate the same return, so one can stand for another.
        is_present = np.bincount(cells, minlength=best_values.size).reshape(best_values.shape) > 0
        means = best_values.mean(axis=1, where=is_present, keepdims=True)
        best_values = np.where(is_present, best_values, means)
    rewards = clipped_team_rewards(batch, settings.max_reward) / value_unit
    returns = [
        lambda_returns(batch, rewards, column, settings.gamma, settings.trace_lambda)
        for column in best_values.T
    ]

    # A row that closes an episode is only bootstrapped from.
    is_step = ~closing_rows(batch)
    trained = np.flatnonzero(is_present & is_step[:, None])
    acted = np.flatnonzero(is_step[rows])
    predictions = team.q_values(taken_qs, *mixing).ravel()[tensor(trained)]
    targets = np.stack(returns, axis=1).astype(np.float32).take(trained)
    td_loss = half_squared_error(predictions=predictions, targets=tensor(targets))
    value_loss = half_squared_error(
        predictions=torch.cat(member_values)[tensor(acted)],
        targets=tensor(best_values.mean(axis=1)[rows[acted]]),
    )
    info = LossInfo(
        td_loss=td_loss.item(),
        value_loss=value_loss.item(),
        q_mean=predictions.mean().item() * value_unit,
        target_mean=float(targets.mean()) * value_unit,
    )
    return td_loss + _MEMBER_VALUE_WEIGHT * value_loss, info


class QMIXLearner(OffPolicyLearner[QMIXSettings]):
    """The learner of a team's Q-networks and their mixer."""

    def __init__(
        self, env_spec: EnvSpec, settings: QMIXSettings, seed: int, device: torch.device
    ) -> None:
        self._team = team = build_team(env_spec, settings, seed).to(device)
        self._target = build_team(env_spec, settings, seed).to(device).requires_grad_(False)
        share_image_scaling(self._target, team)
        row_dtype = row_type(team.agents, team.slots, global_state_spec(env_spec, settings))
        super().__init__(settings, seed, env_spec.seats, row_dtype, Adam(team.parameters()))

    def retune(self, settings: QMIXSettings) -> None:
        self.require_replay_capacity(settings, settings.sequence + 1)
        rows = 4 * settings.minibatch * (settings.sequence + 1)  # With what is made of them.
        require_room(self.row_dtype, rows, "`minibatch` or `sequence`")
        self.settings = settings
        for team in (self._team, self._target):
            allow_fusing(team, settings.fused)
            set_precision(team, settings.precision)
        self.threads = 1 if all(map(torch_threads_for, self._team.agents)) else None

    def learn(self, experiences: Sequence[TeamSteps], steps: int) -> Lesson:
        settings, experiences = self.settings, self.pooled(experiences)
        self.begin_iteration(steps, sum(each.steps for each in experiences))
        self._store(Episodes.join([each.items for each in experiences]), near_step(steps))

        lr = scheduled(settings.lr, steps, settings.schedule_steps)
        results, trained_steps = [], 0
        size = self.replicas.share_of(settings.minibatch)
        generator = self.replicas.own_generator(self.generator)
        for _ in self.gradient_steps():
            batch = self.replay.sample_episodes(size, generator)
            results.append(self._update(batch, lr))
            trained_steps += self._count_decisions(batch)
        if not all(each.isfinite().all() for each in self._team.parameters()):
            raise DivergedError("the network's output")

        names = [*LossInfo._fields, "grad_norm"]
        means = np.mean(results, axis=0).tolist() if results else [None] * len(names)
        metrics = {
            **dict(zip(names, means, strict=True)),
            "lr": lr,
            "epsilon": self._epsilon(steps),
            **self.replay_metrics(),
        }
        return Lesson(trained_steps, len(results), metrics)

    def _store(self, episodes: Episodes, where: RowLocator) -> None:
        """Add `episodes` to the buffer, and update the statistics of observations and returns."""
        if not len(episodes.rows):
            return
        team, rows = self._team, episodes.rows
        if team.mixer is not None:
            self.outliers.measure(team.mixer.codec, rows["state"], where, "global state")
        raw_rewards = clipped_team_rewards(episodes, self.settings.max_reward)
        rewards = self.outliers.clip_rewards(raw_rewards, where)
        was_clipped = rewards != raw_rewards
        rows["reward"][was_clipped] = rewards[was_clipped]
        # The unit of values is the root mean square of the observed returns. No mean is taken off,
        # since the value after an episode's end must be 0 in any unit. Each task measures its own.
        returns = lambda_returns(episodes, rewards, np.zeros(len(rows)), self.settings.gamma, 1)
        moments = Moments(len(returns), np.zeros(1), np.square(returns).mean(keepdims=True))
        for policy, agent in enumerate(team.agents):
            members = rows[str(policy)]
            if members["acting"].any():
                obs = members["view"][members["acting"]]
                label = f"policy {policy} observation" if len(team.agents) > 1 else "observation"
                self.outliers.measure(agent.observations, obs, where, label)
            agent.returns = moments if self.replay.awaits_new_task else agent.returns.merge(moments)
        self.replay.add(episodes, self.generator)

    def _update(self, batch: Episodes, lr: float) -> list[float]:
        """Take one gradient step. Returns the fields of `LossInfo`, then the gradient's norm."""

        def grads_of(part: Episodes) -> tuple[Sequence[Tensor | None], Array]:
            share = len(part.rows) / len(batch.rows)
            loss, info = qmix_loss(self._team, self._target, part, self.settings)
            return self.optimiser.grads(loss * share), np.array(info) * share

        # Whether to split depends on sizes alone, so the number of cores changes no bit.
        is_large = len(batch.rows) * self._team.slots.count >= _MIN_DECISIONS_TO_SPLIT
        split = is_large and self._is_fused and len(batch.lengths) > 1
        parts = batch.halves() if split else [batch]
        grads, infos = zip(*parallel_map(grads_of, parts), strict=True)
        self.optimiser.set_gradient(grads)
        return [*np.sum(infos, axis=0), self.optimiser.step(lr, self.settings.max_grad_norm)]

    def update_target(self) -> None:
        self._target.load_state_dict(self._team.state_dict())

    def weights(self) -> State:
        mixer, epsilon = self._team.mixer, self._epsilon(self.steps)
        first, *others = (agent.state() | {"epsilon": epsilon} for agent in self._team.agents)
        return join_policies([first | {"aid": None if mixer is None else mixer.state()}, *others])

    def state(self) -> State:
        return super().state() | {"target": saving.weights_of(self._target)}

    def restore(self, weights: State, state: State) -> None:
        first, *_ = restore_policies(self._team.agents, weights)
        if self._team.mixer is not None:
            self._team.mixer.restore(first["aid"])
        saving.load_weights(self._target, state["target"], None)
        super().restore(weights, state)

    def summary(self) -> str:
        return summarise(self._team, self._is_fused)

    def _count_decisions(self, batch: Episodes) -> int:
        is_step = ~closing_rows(batch)
        policies = range(len(self._team.agents))
        return sum(int(batch.rows[str(policy)]["acting"][is_step].sum()) for policy in policies)

    @property
    def _is_fused(self) -> bool:
        return all(agent.network.fused for agent in self._team.agents)

    def _epsilon(self, steps: int) -> float:
        return scheduled(self.settings.epsilon, steps, self.settings.schedule_steps)


def _make_actor(env: Env, settings: QMIXSettings, context: Context) -> PolicyActor:
    """The usual actor, with ε-greedy agents and a writer of one row for each team step."""

    def make_writer(env_spec: EnvSpec, policies: Sequence[Policy]) -> TeamStepWriter:
        _require_discrete(policies)
        state_spec = global_state_spec(env_spec, settings)
        return TeamStepWriter(env, env_spec, policies, state_spec, settings.sequence)

    return make_policy_actor(QAgent, env, settings, context, make_writer)


def _require_discrete(policies: Sequence[Policy]) -> None:
    for policy in policies:
        if policy.actions.gaussians:
            raise UsageError(
                f"`qmix` needs discrete actions, and seat {policy.group.seats[0]} has continuous "
                f"ones: {spaces.show(policy.group.action_space)}. Use `mappo`."
            )


QMIX = Algorithm(
    "Q-learning for a team, through a monotonic mixer.",
    QMIXSettings,
    QMIXLearner,
    _make_actor,
    is_for_teams=True,
    is_data_parallel=True,
)
