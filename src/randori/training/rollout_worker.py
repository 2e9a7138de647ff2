"""A rollout worker: an environment's copies and the actor that plays in them.

The trainer's own process and each remote worker build the same one.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from randori.agents.multi_policy import policies_of
from randori.agents.player import NamedPlayer
from randori.algorithms.muzero.settings import AlphaZeroSettings
from randori.base.code_bundle import CodeBundle
from randori.base.errors import UsageError
from randori.base.settings import Settings
from randori.base.types import State
from randori.collect.actor import Actor, Context, Inference
from randori.collect.user_metrics import MetricsFn
from randori.distributed import cluster
from randori.envs.adapters.python_games import ReplayableGameVector
from randori.envs.adapters.subprocess_env import SubprocessEnv, can_use_subprocesses
from randori.envs.env import Env, EnvSpec
from randori.learning.algorithm import OptionalSettings, announce_new_task
from randori.nets.network import CPU
from randori.players.opponent_sampler import MatchSpec, OpponentDistribution, OpponentSampler
from randori.registry import copy_limits, environments
from randori.registry.algorithms import find_algorithm
from randori.registry.environments import EnvLike
from randori.registry.players import PlayerSpec
from randori.registry.side_effects import has_no_side_effects


@dataclass(frozen=True)
class WorkerSpec:
    """The part of a run's specification that a rollout worker needs. It never changes."""

    algorithm: str
    env: EnvLike
    env_args: Mapping[str, Any]
    metrics_fn: MetricsFn | None
    opponent: PlayerSpec | None
    teachers: Mapping[str, PlayerSpec] = field(default_factory=dict)  # As settings name them.
    match_spec: MatchSpec | None = None  # In a league, in place of an opponent.

    def build(
        self, values: State, env_changes: State, inference: Inference | None
    ) -> "RolloutWorker":
        """A remote process's worker, for the settings with these `values`."""
        settings = find_algorithm(self.algorithm).settings.parse(values)
        with contextlib.ExitStack() as env_stack:
            # The trainer has already shown that so many copies can be open together.
            env = self.open_env(settings, env_changes, env_stack, tested_copies=settings.envs)
            return RolloutWorker(self, env, env_stack, settings, env_changes, inference)

    def open_env(
        self,
        settings: Settings,
        env_changes: State,
        env_stack: contextlib.ExitStack,
        tested_copies: int = 0,
    ) -> Env:
        """The environment with `settings.envs` copies, which `env_stack` will close.

        Whether the copies can be open together is tested first, unless that is already known.
        """
        copies = settings.envs
        needs_test = copies != tested_copies
        if needs_test and 1 < copies <= (settings.env_processes or 1):  # A process for each copy.
            limit = environments.find_limit(self.env, self.env_args)
            needs_test = limit is None or not limit.is_per_process
        opened = environments.opened if needs_test else environments.opened_without_probe
        return env_stack.enter_context(opened(self.env, copies, self.env_args, env_changes))


class WorkerUpdate(NamedTuple):
    """The arguments of `RolloutWorker.change`, as they are sent to a remote worker."""

    values: State  # Of the settings.
    env_changes: State
    opponents: OpponentDistribution | None


class RolloutWorker:
    """An open environment and its actor. It takes over `env` and all of `env_stack`. Close it.

    If only one copy may be open at a time, it closes its own to make room for any other. The next
    `change` then opens it again.
    """

    def __init__(
        self,
        spec: WorkerSpec,
        env: Env,
        env_stack: contextlib.ExitStack,
        settings: Settings,
        env_changes: State,
        inference: Inference | None = None,
        device: torch.device = CPU,
    ) -> None:
        self._spec, self._inference, self._device = spec, inference, device
        self._algorithm = find_algorithm(spec.algorithm)
        self._settings, self._env_changes = settings, env_changes
        require_copies(env, settings)
        self._opponent_sampler = self._new_opponent_sampler(env)
        self.env = self._in_subprocesses(env, settings, env_changes, env_stack)
        self.actor = self._new_actor(self.env, settings, self._opponent_sampler)
        self._own(env_stack)

    def change(
        self, settings: Settings, env_changes: State, opponents: OpponentDistribution | None = None
    ) -> bool:
        """Put these in force, and say whether that took a new actor. An error changes nothing."""
        env, actor, opponent_sampler = self.env, self.actor, self._opponent_sampler
        changed_args = {
            name for name, new in env_changes.items() if self._env_changes.get(name, ...) != new
        }
        needs_env = (
            not self.is_open
            or settings.envs != env.copies
            or settings.env_processes != self._settings.env_processes
            or not changed_args <= environments.adjustable(env)
        )
        needs_actor = needs_env or self.acts_differently(settings)
        with contextlib.ExitStack() as env_stack:
            if needs_env:
                env = self.open_another(settings, env_changes, env_stack)
                require_copies(env, settings)
                env = self._in_subprocesses(env, settings, env_changes, env_stack)
                opponent_sampler = self._new_opponent_sampler(env)
            if needs_actor:
                actor = self._new_actor(env, settings, opponent_sampler)
            if changed_args and not needs_env:
                environments.adjust(env, env_changes)
                announce_new_task(actor)

            self.env, self.actor, self._opponent_sampler = env, actor, opponent_sampler
            self._settings, self._env_changes = settings, env_changes
            if needs_env:
                with self._env_stack:  # The old environment is closed once the new one is in place.
                    self._own(env_stack)
        if opponent_sampler is not None and opponents is not None:
            opponent_sampler.enter(opponents)
        return needs_actor

    def reconfigure(self, update: WorkerUpdate) -> bool:
        """`change`, given plain data."""
        settings = self._algorithm.settings.parse(update.values)
        return self.change(settings, update.env_changes, update.opponents)

    def acts_differently(self, settings: Settings) -> bool:
        """Whether `settings` differ from the present ones in any that the actor reads."""
        return any(
            getattr(settings, name) != getattr(self._settings, name, ...)
            for name in settings.acting
        )

    def check_actor(self, settings: Settings) -> None:
        """Raise `UsageError` unless there could be an actor with these `settings`."""
        self._new_actor(self.env, settings, self._new_opponent_sampler(self.env))

    @property
    def is_exclusive(self) -> bool:
        """Whether its copies must be closed before another is opened.

        That is so for any environment that was given `envs=1`, unless it is known to be harmless.
        """
        spec = self._spec
        if environments.known_limit(spec.env, spec.env_args) is not None:
            return True
        return self.env.copies == 1 and environments.may_have_side_effects(spec.env)

    def make_room(self) -> bool:
        """Close its copies if it `is_exclusive`, and say whether it is."""
        is_exclusive = self.is_exclusive
        if is_exclusive:
            self.close()
        return is_exclusive

    def open_another(
        self, settings: Settings, env_changes: State, env_stack: contextlib.ExitStack
    ) -> Env:
        """Another environment, which `env_stack` will close. It must have the same spaces."""
        self.make_room()
        env = self._spec.open_env(settings, env_changes, env_stack, tested_copies=self.env.copies)
        require_same_spaces(env.layout, self.env.layout)
        return env

    def close(self) -> None:
        """Close the environment."""
        self.is_open = False
        self._env_stack.close()

    def _own(self, env_stack: contextlib.ExitStack) -> None:
        """Take over the closing of the environment, and let others ask for that."""
        self.is_open = True
        self._env_stack = env_stack.pop_all()
        if environments.may_have_side_effects(self._spec.env):
            self._env_stack.enter_context(
                copy_limits.registered_as_open(self._spec.env, self.close)
            )

    def _in_subprocesses(
        self, env: Env, settings: Settings, env_changes: State, env_stack: contextlib.ExitStack
    ) -> Env:
        """`env`, stepped by as many processes as the settings ask for and it allows."""
        spec, processes = self._spec, settings.env_processes
        if isinstance(env, ReplayableGameVector) and env.search_processes is not None:
            if processes is not None or cluster.is_connected():
                env.search_processes.limit = processes or 1
            if isinstance(settings, AlphaZeroSettings):
                return env
        if processes == 1:
            return env
        if not can_use_subprocesses(env):
            if processes is None:
                return env
            raise UsageError(
                "`env_processes` is for Gymnasium and PettingZoo environments that are not "
                "already vectorised, and not on Windows. Leave it out, or use --workers."
            )
        if env.copies == 1 or (processes is None and cluster.is_connected()):
            return env
        movable = processes is not None or has_no_side_effects(spec.env, spec.env_args, env.parts)
        code_bundle = (lambda: self._code_bundle) if movable else None
        wrapped = SubprocessEnv(env, code_bundle, env_changes, processes)
        return env_stack.enter_context(contextlib.closing(wrapped))

    @cached_property
    def _code_bundle(self) -> CodeBundle:
        """The environment's code. It is kept, so an edit in mid-run reaches no later process."""
        return environments.bundle_for_subprocess(self._spec.env, self._spec.env_args)

    def _new_opponent_sampler(self, env: Env) -> OpponentSampler | None:
        match_spec = self._spec.match_spec
        return None if match_spec is None else OpponentSampler(env, match_spec)

    def _new_actor(
        self, env: Env, settings: Settings, opponent_sampler: OpponentSampler | None
    ) -> Actor[Any]:
        spec, opponent = self._spec, None
        if opponent_sampler is not None:
            opponent = NamedPlayer("of the league", opponent_sampler)
        elif spec.opponent is not None:
            opponent = spec.opponent.seat(env)
        teacher = self._teacher(env, OptionalSettings.of(settings).teacher)
        context = Context(
            spec.metrics_fn,
            opponent,
            inference=self._inference,
            teacher=teacher,
            device=self._device,
        )
        return self._algorithm.actor(env, settings, context)

    def _teacher(self, env: Env, name: str | None) -> list[NamedPlayer]:
        """The teacher's policies, or the teacher itself if it is a script."""
        if name is None:
            return []
        if name not in self._spec.teachers:
            raise UsageError(
                f"The run does not know the teacher {name}. Name it in the settings or a stage at "
                "the start, or on a resume."
            )
        teacher, inference = self._spec.teachers[name].seat(env), self._inference
        policies = [
            each if inference is None else inference.policy((name, number), each.group, each.design)
            for number, each in enumerate(policies_of(teacher.player))
        ]
        return [teacher._replace(player=policy) for policy in policies] or [teacher]


def require_copies(env: Env, settings: Settings) -> None:
    """Refuse an environment that did not open with the copies that it was asked for."""
    if env.copies != settings.envs:
        raise UsageError("`envs` cannot change: this environment fixes its own number of copies.")


def require_same_spaces(new: EnvSpec, old: EnvSpec) -> None:
    """Refuse arguments that have led to `new` spaces, which the same agent would not fit."""
    if not new.is_compatible_with(old):
        raise UsageError(
            "These arguments change the environment's spaces, and one agent must fit them all. "
            "Keep the spaces at their largest, and pad or mask what is not in use."
        )
