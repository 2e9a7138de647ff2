"""A queue that any Ray task or actor can use.

Pickles a queue's items, so that its process need not import what they are made of.
"""

import contextlib
import io
import math
import numbers
import pickle
import threading
import time
from collections.abc import Iterable, Iterator
from queue import Empty, Full
from typing import Any, NamedTuple, Self

import cloudpickle

from randori.base.errors import RandoriError, UsageError, brief, whole_number
from randori.distributed import cluster
from randori.distributed.placement import Placement
from randori.distributed.queue_actor import AGAIN, QueueActor

_PLAIN = frozenset({int, float, bool, str, type(None)})


def serialise(items: Iterable[Any]) -> list[Any]:
    """`items` as a queue holds them."""
    items = list(items)
    sealer = None if _PLAIN.issuperset(map(type, items)) else _Sealer()
    return items if sealer is None else [sealer.seal(item) for item in items]


def deserialise(sealed: Any) -> Any:
    """One of the items that `seal` was given."""
    if type(sealed) is not list:
        return pickle.loads(sealed) if type(sealed) is bytes else sealed
    data, *handles = sealed
    reader = _Reader(io.BytesIO(data))
    reader.handles = handles
    return reader.load()


def _handle(number: int) -> Any:
    """Stands in a pickle for one of the handles that travel beside it."""
    raise pickle.UnpicklingError("The item's handles are missing.")


class _Sealer(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves Ray's references and actor handles out, since Ray must see them to keep them alive."""

    def __init__(self) -> None:
        ray = cluster.library()
        self._kinds = ray.ObjectRef, ray.actor.ActorHandle
        self._file = io.BytesIO()
        super().__init__(self._file)

    def serialise(self, item: Any) -> bytes | list[Any]:
        """The pickle of `item`, in a list with its handles if it has any."""
        self._handles: list[Any] = []
        self._file.seek(0)
        self._file.truncate()
        self.clear_memo()
        self.dump(item)
        data = self._file.getvalue()
        return [data, *self._handles] if self._handles else data

    def reducer_override(self, thing: Any) -> Any:
        if not isinstance(thing, self._kinds):
            return super().reducer_override(thing)
        self._handles.append(thing)
        return _handle, (len(self._handles) - 1,)


class _Reader(pickle.Unpickler):
    handles: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _handle.__name__):
            return self.handles.__getitem__
        return super().find_class(module, name)


class SetAside(NamedTuple):
    """An item that used up its attempts, and why the last one failed."""

    item: Any
    attempts: int
    reason: str


class Queue:
    """First in, first out, across Ray's tasks and actors. Pass it to them as an argument.

    It holds up to `maxsize` items, or any number if that is 0. An item that has been leased
    `attempts` times and never acknowledged is set aside. If this process is on no Ray, a private
    one is started, and lasts until the process ends.

    `block` and `timeout` are as in the standard library, whose `Full` and `Empty` it raises.
    """

    def __init__(self, maxsize: int = 0, *, attempts: int = 3) -> None:
        self.maxsize = whole_number("maxsize", maxsize, 0)
        attempts = whole_number("attempts", attempts)
        cluster.stay_connected(Placement())
        self._depot = cluster.start_here(QueueActor, self.maxsize, attempts)

    def qsize(self) -> int:
        """How many items are waiting. Leased ones are not."""
        return int(self._call("counts")[0])

    def size(self) -> int:
        """The same as `qsize`."""
        return self.qsize()

    def empty(self) -> bool:
        """Whether no item is waiting."""
        return self.qsize() == 0

    def full(self) -> bool:
        """Whether there is no room. A leased item keeps its room until it is acknowledged."""
        return 0 < self.maxsize <= sum(self._call("counts"))

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """Add `item`."""
        self.put_batch([item], block, timeout)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Remove and return the oldest item."""
        return self.get_batch(1, block, timeout)[0]

    def put_batch(
        self, items: Iterable[Any], block: bool = True, timeout: float | None = None
    ) -> None:
        """Add all of `items` side by side, or none of them."""
        patience, sealed = _patience(block, timeout), serialise(items)
        self._require_possible(len(sealed), block)
        if not self._call("put", sealed, patience):
            raise Full

    def get_batch(
        self, num_items: int, block: bool = True, timeout: float | None = None
    ) -> list[Any]:
        """Remove and return the oldest `num_items` items, or none of them."""
        patience, count = _patience(block, timeout), whole_number("num_items", num_items, 0)
        self._require_possible(count, block)
        return [deserialise(each) for each in self._ask("take", patience, count)]

    async def put_async(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """`put`, for an async actor, whose other calls go on meanwhile."""
        if not await self._call_async("put", serialise([item]), _patience(block, timeout)):
            raise Full

    async def get_async(self, block: bool = True, timeout: float | None = None) -> Any:
        """`get`, likewise."""
        left = _countdown(_patience(block, timeout))
        while (answer := await self._call_async("take", 1, next(left))) == AGAIN:
            pass
        return deserialise(_found(answer)[0])

    def put_nowait(self, item: Any) -> None:
        """`put` without blocking."""
        self.put(item, block=False)

    def get_nowait(self) -> Any:
        """`get` without blocking."""
        return self.get(block=False)

    def put_nowait_batch(self, items: Iterable[Any]) -> None:
        """`put_batch` without blocking."""
        self.put_batch(items, block=False)

    def get_nowait_batch(self, num_items: int) -> list[Any]:
        """`get_batch` without blocking."""
        return self.get_batch(num_items, block=False)

    def lease(
        self, block: bool = True, timeout: float | None = None, *, seconds: float = 30
    ) -> "Lease":
        """Borrow the oldest item. Unless it is acknowledged in `seconds`, it is delivered again."""
        if not (isinstance(seconds, numbers.Real) and 0 < seconds <= 10**7):
            raise UsageError(f"`seconds` must be above 0 and at most 1e7, not {brief(seconds)}.")
        ticket, sealed, attempt = self._ask(
            "lease", _patience(block, timeout), float(seconds), None
        )
        return Lease(self, ticket, deserialise(sealed), attempt, float(seconds))

    def set_aside(self) -> list[SetAside]:
        """The items that used up their attempts, oldest first."""
        return [SetAside(deserialise(item), *rest) for item, *rest in self._call("set_aside")]

    def shutdown(self) -> None:
        """Drop the items, and end the queue's process. Any call then raises `RandoriError`."""
        cluster.kill(self._depot)

    def _require_possible(self, count: int, block: bool) -> None:
        if block and 0 < self.maxsize < count:
            raise UsageError(
                f"A batch of {count:,} would wait for ever on a queue of {self.maxsize:,}. Split "
                "it, or raise `maxsize`."
            )

    def _ask(self, method: str, patience: float | None, *arguments: Any) -> Any:
        left = _countdown(patience)
        while (answer := self._call(method, *arguments, next(left))) == AGAIN:
            pass
        return _found(answer)

    def _call(self, *request: Any) -> Any:
        with _reaching() as ray:
            return ray.get(self._depot.call.remote(list(request)))

    async def _call_async(self, *request: Any) -> Any:
        with _reaching():
            return await self._depot.call.remote(list(request))


class Lease:
    """An `item` that is still the queue's, and which `attempt` at it this is, from 1.

    A `with` block renews it for as long as the block runs. Then it is acknowledged, or released if
    the block raises. Each method says whether the lease still held; if not, the item may already be
    with someone else.
    """

    def __init__(self, queue: Queue, ticket: int, item: Any, attempt: int, seconds: float) -> None:
        self.item, self.attempt = item, attempt
        self._queue, self._ticket, self._seconds = queue, ticket, seconds

    def ack(self) -> bool:
        """Be done with the item."""
        return bool(self._queue._call("ack", self._ticket))

    def release(self, reason: str = "its consumer released it") -> bool:
        """Give the item back, in its old place in the order. This uses up an attempt."""
        return bool(self._queue._call("release", self._ticket, str(reason)))

    def renew(self) -> bool:
        """Start the lease's seconds afresh."""
        return bool(self._queue._call("renew", self._ticket, self._seconds))

    def __enter__(self) -> Self:
        self._ended = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        self._renewer.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._ended.set()
        self._renewer.join()
        if error is None:
            self.ack()
        else:
            self.release(f"{type(error).__name__}: {error}")

    def _keep_renewing(self) -> None:
        try:
            while not self._ended.wait(self._seconds / 4) and self.renew():
                pass
        except RandoriError:  # The block's end will say so.
            pass


@contextlib.contextmanager
def _reaching() -> Iterator[Any]:
    """Surround a call to a queue's process. Gives the `ray` module."""
    ray = cluster.library()
    if ray.is_initialized():
        with contextlib.suppress(ray.exceptions.RayActorError):
            yield ray
            return
    raise RandoriError(
        "The queue is gone: it was shut down, or its maker, its node or its Ray has ended."
    )


def _countdown(patience: float | None) -> Iterator[float | None]:
    """What is left of `patience`, each time that it is asked."""
    began = time.monotonic()
    while True:
        yield None if patience is None else max(patience - (time.monotonic() - began), 0)


def _found(answer: Any) -> Any:
    if answer is None:
        raise Empty
    return answer


def _patience(block: bool, timeout: Any) -> float | None:
    if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
        raise UsageError(f"`timeout` must be None or at least 0, not {brief(timeout)}.")
    if not block:
        return 0
    return None if timeout is None or math.isinf(timeout) else float(timeout)
