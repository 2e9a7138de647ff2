"""A number of like processes on Ray, each replaced when it dies, hangs or raises."""

import enum
import logging
import secrets
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from randori.base.code_bundle import CodeBundle
from randori.base.errors import RandoriError, UsageError
from randori.base.version import __version__
from randori.distributed import cluster
from randori.distributed.placement import Placement, Role
from randori.distributed.ray_actor import Failure, Heartbeat, RayActor
from randori.distributed.resources import affordable

POLL_SECONDS = 0.25
_LOOKS = 8  # At each pulse, in the time after which a process counts as hung.
_OPENING_SECONDS = 120  # More time for imports and for building environments.
_CLOSING_SECONDS = 3

log = logging.getLogger(__name__)


class _Stage(enum.Enum):
    PLACING = enum.auto()
    OPENING = enum.auto()
    READY = enum.auto()


@dataclass(eq=False)
class WorkerHandle:
    """One life of the process in one place of a crew."""

    number: int  # Of its place.
    key: str  # Of this life.
    actor: Any
    call: Any  # The one call that it has yet to answer, if any.
    stage: _Stage = _Stage.PLACING
    heartbeat: int = 0
    since: float = field(default_factory=time.monotonic)  # It last showed progress.


class WorkerEvent(NamedTuple):
    """A member's `answer`, or else why it was `lost`, and whether it `died` without a word."""

    member: WorkerHandle
    answer: Any = None
    lost: str | None = None
    died: bool = False


class ActorPool:
    """Begins to start the processes that have `role`, each with the tenant in `parcel`. Close it.

    Nothing happens between calls to `poll`. A place whose members fail more than `retries` times
    with no `forgive` in between is an error, and so is having no member for `wait_seconds`.
    With `excuses`, a member that had started is not to blame, since its job may be.
    """

    def __init__(
        self,
        role: Role,
        parcel: CodeBundle,
        placement: Placement,
        host: type = RayActor,
        excuses: bool = False,
    ) -> None:
        options, size = placement.options, placement.roles.count(role)
        self._excuses = excuses
        self._ray, self._options = cluster.library(), options
        self._role, self._parcel = affordable(role, placement), self._ray.put(parcel)
        self._threads = max(int(role.cpus), 1)
        self._host = self._ray.remote(host).options(
            num_cpus=self._role.cpus,
            num_gpus=self._role.gpus,
            enable_task_events=False,
            **getattr(host, "ray_options", {}),
        )
        self._period = options.hang_seconds / _LOOKS
        self._looked = self._manned = time.monotonic()
        self._failures = [0] * size
        self.restarts = 0
        self.members = [self._recruit(number) for number in range(size)]

    @property
    def ready(self) -> list[WorkerHandle]:
        """The members that have started, and are not known to have failed."""
        return [member for member in self.members if member.stage is _Stage.READY]

    @property
    def idle(self) -> list[WorkerHandle]:
        """Those that can be asked."""
        return [member for member in self.ready if member.call is None]

    def assemble(self) -> None:
        """Wait until every member is ready."""
        # On a private Ray there is room, and many processes are only slow to start.
        patience = self._options.wait_seconds + cluster.is_private() * 5 * len(self.members)
        while len(self.ready) < len(self.members):
            self.poll()
            waiting = [each.since for each in self.members if each.stage is _Stage.PLACING]
            if waiting and time.monotonic() > min(waiting) + patience:
                raise UsageError(self._no_room(len(self.members) - len(waiting)))

    def ask(self, member: WorkerHandle, method: str, *arguments: Any) -> None:
        """Call a method of an idle member's tenant. The answer comes from `poll`."""
        member.call = member.actor.call.remote(method, *arguments)

    def forgive(self, number: int) -> None:
        """Note that the place `number` has done some good."""
        self._failures[number] = 0

    def poll(
        self,
        seconds: float = POLL_SECONDS,
        also: Sequence[Any] = (),
        only: Iterable[WorkerHandle] | None = None,
    ) -> list[WorkerEvent]:
        """Wait up to `seconds` for any call to end, or any of `also`, and see to the members, or
        to `only` some.
        """
        members = list(self.members if only is None else only)
        cluster.require_connection()
        calls = {member.call: member for member in members if member.call is not None}
        if seconds and (calls or also):
            self._ray.wait([*calls, *also], timeout=seconds)
        ended = self._ray.wait(list(calls), num_returns=len(calls), timeout=0)[0] if calls else []
        news = [each for call in ended for each in self._hear(calls[call])]
        now = time.monotonic()
        if now >= self._looked + self._period:
            self._looked = now
            living = [member for member in members if self.members[member.number] is member]
            news += [each for member in living for each in self._look_at(member, now)]
        if any(member.stage is not _Stage.PLACING for member in self.members):
            self._manned = now
        elif self.restarts and now > self._manned + self._options.wait_seconds:
            raise RandoriError(self._no_room(0))
        return news

    def close(self) -> None:
        """Give the members a moment to finish and to close their tenants, and then end them."""
        try:
            if cluster.is_connected() and (ready := self.ready):
                closing = [member.actor.close.remote() for member in ready]
                self._ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)
        finally:
            members, self.members = self.members, []
            for member in members:
                self._dismiss(member)

    def _recruit(self, number: int) -> WorkerHandle:
        key = secrets.token_hex(8)
        actor = self._host.remote(key, self._period)
        return WorkerHandle(number, key, actor, actor.version.remote())

    def _hear(self, member: WorkerHandle) -> list[WorkerEvent]:
        call, member.call = member.call, None
        try:
            answer = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            return self._replace(member, "died", str(error))
        if isinstance(answer, Failure):
            if answer.deliberate is None:
                return self._replace(member, "raised an error", answer.trace)
            if member.stage is not _Stage.READY:
                self._dismiss(member)
                self.members[member.number] = self._recruit(member.number)
            raise answer.deliberate
        if member.stage is _Stage.READY:
            return [WorkerEvent(member, answer)]
        member.since = time.monotonic()
        if member.stage is _Stage.OPENING:
            member.stage = _Stage.READY
        elif answer != __version__:
            raise UsageError(f"A node has Randori {answer}, not {__version__}. Install one on all.")
        else:
            member.stage = _Stage.OPENING
            member.call = member.actor.open.remote(self._parcel, self._threads)
        return []

    def _look_at(self, member: WorkerHandle, now: float) -> list[WorkerEvent]:
        if member.stage is _Stage.PLACING:
            return []
        heartbeat, stack = Heartbeat.read(member.key)
        if heartbeat != member.heartbeat:
            member.heartbeat, member.since = heartbeat, now
        limit = self._options.hang_seconds + _OPENING_SECONDS * (member.stage is _Stage.OPENING)
        if now - member.since <= limit:
            return []
        detail = f"It was last seen here:\n{stack}" if stack else ""
        advice = "If it is only slow, raise `hang_seconds` with --cluster."
        return self._replace(member, f"made no progress for {limit:g} s", detail + advice)

    def _replace(self, member: WorkerHandle, what: str, detail: str) -> list[WorkerEvent]:
        number, name = member.number, self._role.name.capitalize()
        name += f" {number}" * (len(self.members) > 1 or self._role.name == "worker")
        self._manned = time.monotonic()
        self._dismiss(member)
        self.members[number] = self._recruit(number)
        self.restarts += 1
        excused = self._excuses and member.stage is _Stage.READY
        self._failures[number] = 0 if excused else self._failures[number] + 1
        if (count := self._failures[number]) > self._options.retries:
            self.forgive(number)
            times = f"{count} times in a row" if count > 1 else "once"
            if "\nFileNotFoundError" in detail and not cluster.is_private():
                detail += "\nIf that is a file of yours, send it with --cluster files=PATH."
            raise RandoriError(f"{name} failed {times}. In the end it {what}.\n{detail}")
        cause = f" ({detail.splitlines()[-1][:200]})" if what.startswith("raised") else ""
        log.warning("%s %s%s, and is being replaced.", name, what, cause)
        return [WorkerEvent(member, lost=f"it {what}.\n{detail}", died=what == "died")]

    def _dismiss(self, member: WorkerHandle) -> None:
        if cluster.is_connected():
            cluster.kill(member.actor)
            Heartbeat.erase(member.key)

    def _no_room(self, placed: int) -> str:
        role, has = self._role, self._ray.cluster_resources()
        return (
            f"In {self._options.wait_seconds:g} s the cluster found room for {placed} of "
            f"{len(self.members)} {role.name}s. Each asks for {role.cpus:g} of its "
            f"{has.get('CPU', 0):g} CPUs and {role.gpus:g} of its {has.get('GPU', 0):g} GPUs. Ask "
            "for less, or raise `wait_seconds` with --cluster if nodes are on their way."
        )
