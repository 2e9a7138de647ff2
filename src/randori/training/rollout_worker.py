"""An environment and its actor, built from a run's names: in the trainer, and in each worker."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from randori.agents.multi_policy import policies_of
from randori.agents.player import NamedPlayer
from randori.base.code_bundle import CodeBundle
from randori.base.errors import UsageError
from randori.base.settings import Settings
from randori.base.types import State
from randori.collect.actor import Actor, Context, Inference
from randori.collect.user_metrics import MetricsFn
from randori.distributed import cluster
from randori.distributed.subprocess_env import SubprocessEnv, can_use_subprocesses
from randori.envs.env import Env, EnvSpec
from randori.learning.algorithm import announce_new_task
from randori.players.opponent_sampler import MatchSpec, OpponentDistribution, OpponentSampler
from randori.registry import copy_limits, env_ids, environments
from randori.registry.algorithms import find_algorithm
from randori.registry.env_ids import has_no_side_effects
from randori.registry.environments import EnvLike
from randori.registry.players import PlayerSpec


@dataclass(frozen=True)
class WorkerSpec:
    """What a stand is built from, and never changes in a run."""

    algorithm: str
    env: EnvLike
    env_args: Mapping[str, Any]
    measure: MetricsFn | None
    opponent: PlayerSpec | None
    teachers: Mapping[str, PlayerSpec] = field(default_factory=dict)  # As settings name them.
    contest: MatchSpec | None = None  # In a league, in place of an opponent.

    def build(
        self, values: State, env_changes: State, inference: Inference | None
    ) -> "RolloutWorker":
        """A stand with an actor, for the settings with these `values`."""
        settings = find_algorithm(self.algorithm).settings.parse(values)
        with contextlib.ExitStack() as held:
            stand = RolloutWorker(self, settings, env_changes, inference, is_tested=True)
            held.callback(stand.close)
            stand.change(settings, env_changes)
            held.pop_all()
        return stand


class WorkerUpdate(NamedTuple):
    """What may change in a run, as it is sent to a worker."""

    values: State  # Of the settings.
    env_changes: State
    cast: OpponentDistribution | None


class RolloutWorker:
    """Opens the environment's copies. The first `change` gives it an actor. Close it.

    If only one copy may be open at a time, it closes its own for any other. The next `change` then
    opens it again.
    """

    actor: Actor[Any]

    def __init__(
        self,
        blueprint: WorkerSpec,
        settings: Settings,
        env_changes: State,
        inference: Inference | None = None,
        is_tested: bool = False,
    ) -> None:
        self._blueprint, self._inference = blueprint, inference
        self._algorithm = find_algorithm(blueprint.algorithm)
        self._settings: Settings | None = None
        self._env_changes, self._held = env_changes, contextlib.ExitStack()
        self._allowed = settings.envs if is_tested else 0  # A number of copies that needs no test.
        self.env = self.open(settings, env_changes, self._held)
        self._opponent_sampler = self._new_roster(self.env)
        self._hold()

    @property
    def takes_turns(self) -> bool:
        """Whether its copies must be closed before another is opened.

        That is so for any environment that was given `envs=1`, unless it is known to be harmless.
        """
        plan = self._blueprint
        if environments.known_limit(plan.env, plan.env_args) is not None:
            return True
        return self.env.copies == 1 and environments.may_have_side_effects(plan.env)

    def make_room(self) -> bool:
        """Close its copies if it `takes_turns`, and say whether it does."""
        if takes_turns := self.takes_turns:
            self.close()
        return takes_turns

    def change(
        self, settings: Settings, env_changes: State, cast: OpponentDistribution | None = None
    ) -> bool:
        """Go on with these, and say whether that took a new actor. An error changes nothing."""
        old, env, opponent_sampler, actor = self._settings, self.env, self._opponent_sampler, None
        changed = {
            name for name, new in env_changes.items() if self._env_changes.get(name, ...) != new
        }
        reopen = settings.envs != env.copies or not changed <= environments.adjustable(env)
        reopen |= old is not None and settings.env_processes != old.env_processes
        reopen |= not self.is_open
        with contextlib.ExitStack() as held:
            if old is None and not reopen:
                env = self._spread(env, settings, env_changes, self._held)
            if reopen:
                env = self.open_alike(settings, env_changes, held)
                require_copies(env, settings)
                env = self._spread(env, settings, env_changes, held)
                opponent_sampler = self._new_roster(env)
            if reopen or any(getattr(settings, n) != getattr(old, n, ...) for n in settings.acting):
                actor = self._actor(env, settings, opponent_sampler)
            if changed and not reopen:
                environments.adjust(env, env_changes)
                if old is not None:
                    announce_new_task(actor or self.actor)
            if reopen:  # The old environment takes the new one's place, and is closed below.
                spent, self._held = self._held, held.pop_all()
                held.enter_context(spent)
            if actor is not None:
                self.actor = actor
            self.env, self._settings, self._env_changes = env, settings, env_changes
            self._opponent_sampler = opponent_sampler
            if reopen:
                self._hold()
        if opponent_sampler is not None and cast is not None:
            opponent_sampler.enter(cast)
        return actor is not None

    def reconfigure(self, fitting: WorkerUpdate) -> bool:
        """`change`, given plain data."""
        values, env_changes, cast = fitting
        return self.change(self._algorithm.settings.parse(values), env_changes, cast)

    def try_actor(self, settings: Settings) -> None:
        """Raise `UsageError` unless there could be an actor with these `settings`."""
        self._actor(self.env, settings, self._new_roster(self.env))

    def open(self, settings: Settings, changes: State, held: contextlib.ExitStack) -> Env:
        """Another environment, which `held` will close."""
        plan, copies = self._blueprint, settings.envs
        how = plan.env, copies, plan.env_args, changes
        if copies == self._allowed:
            return held.enter_context(environments.opened_untested(*how))
        if 1 < copies <= (settings.env_processes or 1):  # Each copy is to have its own process.
            limit = environments.find_limit(plan.env, plan.env_args)
            if limit is not None and limit.is_per_process:
                return held.enter_context(environments.opened_untested(*how))
        return held.enter_context(environments.opened(*how))

    def open_alike(self, settings: Settings, changes: State, held: contextlib.ExitStack) -> Env:
        """`open`, refusing other spaces than the present ones."""
        self.make_room()
        env = self.open(settings, changes, held)
        require_same_spaces(env.layout, self.env.layout)
        return env

    def close(self) -> None:
        """Close the environment."""
        self.is_open = False
        self._held.close()

    def _hold(self) -> None:
        self.is_open, self._allowed = True, self.env.copies
        if environments.may_have_side_effects(env := self._blueprint.env):
            self._held.enter_context(copy_limits.holding(env, self.close))

    def _spread(
        self, env: Env, settings: Settings, changes: State, held: contextlib.ExitStack
    ) -> Env:
        """`env`, in as many processes as the settings call for and it can bear."""
        plan, processes = self._blueprint, settings.env_processes
        if processes == 1:
            return env
        if not can_use_subprocesses(env):
            if processes is None:
                return env
            raise UsageError(
                "`env_processes` is for Gymnasium's and PettingZoo's environments that are made "
                "one copy at a time, and not on Windows. Leave it out, or use --workers."
            )
        if env.copies == 1 or (processes is None and cluster.is_connected()):
            return env
        movable = processes is not None or has_no_side_effects(plan.env, plan.env_args, env.parts)
        spread = SubprocessEnv(env, (lambda: self._parcel) if movable else None, changes, processes)
        return held.enter_context(contextlib.closing(spread))

    @cached_property
    def _parcel(self) -> CodeBundle:
        """It is kept, so that a file which is edited in mid-run is the same in every process."""
        plan = self._blueprint
        source = env_ids.portable(plan.env)
        return CodeBundle.pack(partial(environments.opened_elsewhere, source, plan.env_args))

    def _new_roster(self, env: Env) -> OpponentSampler | None:
        contest = self._blueprint.contest
        return None if contest is None else OpponentSampler(env, contest)

    def _actor(
        self, env: Env, settings: Settings, opponent_sampler: OpponentSampler | None
    ) -> Actor[Any]:
        plan = self._blueprint
        opponent = None if plan.opponent is None else plan.opponent.seat(env)
        opponent = (
            opponent if opponent_sampler is None else NamedPlayer("of the league", opponent_sampler)
        )
        teacher = self._teacher(env, getattr(settings, "teacher", None))
        context = Context(plan.measure, opponent, inference=self._inference, teacher=teacher)
        return self._algorithm.actor(env, settings, context)

    def _teacher(self, env: Env, name: str | None) -> list[NamedPlayer]:
        if name is None:
            return []
        if name not in self._blueprint.teachers:
            raise UsageError(
                f"The run does not know the teacher {name}. Name it in the settings or a stage at "
                "the start, or on a resume."
            )
        whole, service = self._blueprint.teachers[name].seat(env), self._inference
        policies = [
            each if service is None else service.policy((name, number), each.group, each.design)
            for number, each in enumerate(policies_of(whole.player))
        ]
        return [whole._replace(player=policy) for policy in policies] or [whole]


def require_copies(env: Env, settings: Settings) -> None:
    """Refuse an environment that did not open with the copies that it was asked for."""
    if env.copies != settings.envs:
        raise UsageError("`envs` cannot change: this environment fixes its own number of copies.")


def require_same_spaces(new: EnvSpec, old: EnvSpec) -> None:
    """Refuse arguments that have led to a `new` layout which the same agent would not fit."""
    if not new.is_like(old):
        raise UsageError(
            "These arguments change the environment's spaces, and one agent must fit them all. "
            "Keep the spaces at their largest, and pad or mask what is not in use."
        )
