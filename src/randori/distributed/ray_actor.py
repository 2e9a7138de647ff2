"""The actor's side of an `ActorPool`: a Ray actor that hosts a worker object, with a heartbeat."""

import contextlib
import gc
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from randori.base.allocator import keep_freed_memory
from randori.base.code_bundle import CodeBundle
from randori.base.errors import RandoriError, show_flags
from randori.base.version import __version__
from randori.distributed import cluster

NAMESPACE = "randori"


class Failure(NamedTuple):
    """The result of a call that raised. `error` is set if it was Randori's, and is not retried."""

    trace: str
    error: RandoriError | None = None


class Heartbeat:
    """A counter in Ray's key-value store, which rises unless work has stopped making progress.

    Calls run on the main thread, as many simulators need, so a hung actor could not answer a health
    check. Counting environment steps tells slow from hung, whatever a fragment's length.
    """

    def __init__(self, key: str, period: float) -> None:
        self._key = key
        self._period = period
        self._count = 0
        self._working = False
        self._watched_env: Any = None
        self._thread_id = threading.get_ident()
        threading.Thread(target=self._publish, daemon=True).start()

    def beat(self) -> None:
        """Record progress."""
        self._count += 1

    @contextlib.contextmanager
    def working(self, working: bool = True) -> Iterator[None]:
        """Mark work that counts as hung unless it beats; or, with False, a wait that does not."""
        was_working = self._working
        self._working = working
        self._thread_id = threading.get_ident()
        try:
            yield
        finally:
            self._working = was_working
            self.beat()

    def fetch(self, reference: Any) -> Any:
        """The object at `reference`. The wait can be long after a node is lost, but is no hang."""
        with self.working(False):
            return cluster.import_ray().get(reference)

    def watch(self, env: Any) -> None:
        """Let each of `env`'s steps count as progress, unless they already do."""
        if env is self._watched_env:
            return
        self._watched_env = env
        step = env.step

        def counted_step(actions: Any) -> Any:
            self._count += 1
            return step(actions)

        env.step = counted_step

    @staticmethod
    def read(key: str) -> tuple[int, str]:
        """The count under `key`, and a stack trace if the actor is making no progress."""
        value = kv_store()._internal_kv_get(key, namespace=NAMESPACE)
        count, _, stack = (value or b"0").decode(errors="replace").partition("\n")
        return int(count), stack

    @staticmethod
    def erase(key: str) -> None:
        """Remove the count of a process that has gone."""
        kv_store()._internal_kv_del(key, namespace=NAMESPACE)

    def _publish(self) -> None:
        published = -1
        while True:
            time.sleep(self._period)
            frame = None
            if self._working and self._count == published:
                frame = sys._current_frames().get(self._thread_id)
            stack = "".join(traceback.format_stack(frame, 50)) if frame else ""
            if not self._working or is_compiling(frame):  # Compiling is slow, but ends.
                self.beat()
            published = self._count
            with contextlib.suppress(Exception):  # The pool will see the count stop.
                text = f"{published}\n{stack[-4000:]}".encode(errors="replace")
                kv_store()._internal_kv_put(self._key, text, namespace=NAMESPACE)


class RayActor:
    """A Ray actor that forwards calls to a worker object.

    That is any object with a `close` method, made by a factory that takes a `Heartbeat`.
    """

    def __init__(self, key: str, period: float) -> None:
        show_flags()
        keep_freed_memory()
        self._heartbeat = Heartbeat(key, period)
        self._worker: Any = None

    def version(self) -> str:
        """The version of Randori on this node."""
        return __version__

    def open(self, bundle: CodeBundle, threads: int) -> Failure | None:
        """Build the worker object with the factory in `bundle`."""
        with self._heartbeat.working():
            try:
                gc.disable()  # Collections while PyTorch is imported would be a fifth of startup.
                factory = bundle.open(cluster.session_folder())
                gc.freeze()
                gc.enable()
                if "torch" in sys.modules:
                    sys.modules["torch"].set_num_threads(threads)
                self._worker = factory(self._heartbeat)
            except BaseException as error:
                return as_failure(error)
        return None

    def call(self, method: str, *args: Any) -> Any:
        """Call a method of the worker object. An error is returned, as a `Failure`."""
        with self._heartbeat.working():
            try:
                return getattr(self._worker, method)(*args)
            except BaseException as error:  # An environment that calls exit() has failed too.
                return as_failure(error)

    def close(self) -> None:
        """Close the worker object."""
        with contextlib.suppress(BaseException):
            self._worker.close()


def is_compiling(frame: FrameType | None) -> bool:
    """Whether Numba's compiler is in the stack that ends at `frame`."""
    frames = traceback.walk_stack(frame) if frame else ()
    return any(str(each.f_globals.get("__name__")).startswith("numba.core.") for each, _ in frames)


def as_failure(error: BaseException) -> Failure:
    """`error` in a form that any process can unpickle."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    with contextlib.suppress(Exception):
        if isinstance(error, RandoriError) and type(error).__module__.startswith("randori."):
            return Failure(trace, pickle.loads(pickle.dumps(error)))
    return Failure(trace)


def kv_store() -> Any:
    """Ray's key-value store."""
    from ray.experimental import internal_kv

    return internal_kv
