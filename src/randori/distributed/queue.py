"""A queue that any Ray task or actor can use.

It is our own actor because Ray's queue has no leases or blocking batches, and gives an item to a
consumer that has died. Senders pickle the items, so that the actor need not import the user's code,
and so that arrays come back writable.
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

_PLAIN_TYPES = frozenset({int, float, bool, str, type(None)})


def serialise(items: Iterable[Any]) -> list[Any]:
    """`items` in the form that the queue's actor holds."""
    items = list(items)
    if _PLAIN_TYPES.issuperset(map(type, items)):
        return items
    pickler = _ItemPickler()
    return [pickler.serialise(item) for item in items]


def deserialise(serialised: Any) -> Any:
    """The item for one element of what `serialise` returned."""
    if type(serialised) is not list:
        return pickle.loads(serialised) if type(serialised) is bytes else serialised
    data, *handles = serialised
    unpickler = _ItemUnpickler(io.BytesIO(data))
    unpickler.handles = handles
    return unpickler.load()


def _handle(number: int) -> Any:
    """A placeholder in a pickle for one of the Ray handles that are sent beside it."""
    raise pickle.UnpicklingError("The item's handles are missing.")


class _ItemPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that leaves out object references and actor handles, which Ray must count."""

    def __init__(self) -> None:
        ray = cluster.import_ray()
        self._handle_types = ray.ObjectRef, ray.actor.ActorHandle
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

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, self._handle_types):
            return super().reducer_override(obj)
        self._handles.append(obj)
        return _handle, (len(self._handles) - 1,)


class _ItemUnpickler(pickle.Unpickler):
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
        self._actor = cluster.start_here(QueueActor, self.maxsize, attempts)

    def qsize(self) -> int:
        """How many items are waiting. Leased ones are not."""
        return self._counts()[0]

    def size(self) -> int:
        """The same as `qsize`."""
        return self.qsize()

    def empty(self) -> bool:
        """Whether no item is waiting."""
        return self.qsize() == 0

    def full(self) -> bool:
        """Whether there is no room. A leased item keeps its room until it is acknowledged."""
        return 0 < self.maxsize <= sum(self._counts())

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
        wait, serialised = _wait_seconds(block, timeout), serialise(items)
        self._require_fits(len(serialised), block)
        if not self._call("put", serialised, wait):
            raise Full

    def get_batch(
        self, num_items: int, block: bool = True, timeout: float | None = None
    ) -> list[Any]:
        """Remove and return the oldest `num_items` items, or none of them."""
        wait, count = _wait_seconds(block, timeout), whole_number("num_items", num_items, 0)
        self._require_fits(count, block)
        return [deserialise(each) for each in self._call_until_served("take", wait, count)]

    async def put_async(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """`put`, for an async actor, whose other calls go on meanwhile."""
        if not await self._call_async("put", serialise([item]), _wait_seconds(block, timeout)):
            raise Full

    async def get_async(self, block: bool = True, timeout: float | None = None) -> Any:
        """`get`, for an async actor, whose other calls go on meanwhile."""
        remaining = _countdown(_wait_seconds(block, timeout))
        while (result := await self._call_async("take", 1, next(remaining))) == AGAIN:
            pass
        return deserialise(_or_empty(result)[0])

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
        lease_id, serialised, attempt = self._call_until_served(
            "lease", _wait_seconds(block, timeout), float(seconds), None
        )
        return Lease(self, lease_id, deserialise(serialised), attempt, float(seconds))

    def set_aside(self) -> list[SetAside]:
        """The items that used up their attempts, oldest first."""
        return [SetAside(deserialise(item), *rest) for item, *rest in self._call("set_aside")]

    def shutdown(self) -> None:
        """Drop the items, and end the queue's process. Any call then raises `RandoriError`."""
        cluster.kill(self._actor)

    def _require_fits(self, count: int, block: bool) -> None:
        if block and 0 < self.maxsize < count:
            raise UsageError(
                f"A batch of {count:,} would wait for ever on a queue of {self.maxsize:,}. Split "
                "it, or raise `maxsize`."
            )

    def _call_until_served(self, method: str, wait: float | None, *args: Any) -> Any:
        remaining = _countdown(wait)
        while (result := self._call(method, *args, next(remaining))) == AGAIN:
            pass
        return _or_empty(result)

    def _counts(self) -> list[int]:
        with _calling_actor() as ray:  # A call with no argument is the quickest.
            return list(ray.get(self._actor.counts.remote()))

    def _call(self, *request: Any) -> Any:
        with _calling_actor() as ray:
            return ray.get(self._actor.call.remote(list(request)))

    async def _call_async(self, *request: Any) -> Any:
        with _calling_actor():
            return await self._actor.call.remote(list(request))


class Lease:
    """An `item` that is still the queue's, and which `attempt` at it this is, from 1.

    A `with` block renews it for as long as the block runs. Then it is acknowledged, or released if
    the block raises. Each method says whether the lease still held; if not, the item may already be
    with someone else.
    """

    def __init__(
        self, queue: Queue, lease_id: int, item: Any, attempt: int, seconds: float
    ) -> None:
        self.item, self.attempt = item, attempt
        self._queue = queue
        self._lease_id = lease_id
        self._seconds = seconds

    def ack(self) -> bool:
        """Be done with the item."""
        return bool(self._queue._call("ack", self._lease_id))

    def release(self, reason: str = "its consumer released it") -> bool:
        """Give the item back, in its old place in the order. This uses up an attempt."""
        return bool(self._queue._call("release", self._lease_id, str(reason)))

    def renew(self) -> bool:
        """Start the lease's seconds afresh."""
        return bool(self._queue._call("renew", self._lease_id, self._seconds))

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
def _calling_actor() -> Iterator[Any]:
    """A context that yields `ray`, and turns the loss of the queue's actor into an error."""
    ray = cluster.import_ray()
    if ray.is_initialized():
        with contextlib.suppress(ray.exceptions.RayActorError):
            yield ray
            return
    raise RandoriError(
        "The queue is gone: it was shut down, or the process that created it, its node or its Ray "
        "cluster has ended."
    )


def _countdown(wait: float | None) -> Iterator[float | None]:
    """The seconds of `wait` that remain, each time that it is advanced."""
    start = time.monotonic()
    while True:
        yield None if wait is None else max(wait - (time.monotonic() - start), 0)


def _or_empty(result: Any) -> Any:
    if result is None:
        raise Empty
    return result


def _wait_seconds(block: bool, timeout: Any) -> float | None:
    if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
        raise UsageError(f"`timeout` must be None or at least 0, not {brief(timeout)}.")
    if not block:
        return 0
    return None if timeout is None or math.isinf(timeout) else float(timeout)
