"""A process on Ray, as it looks from inside. It runs a tenant, and shows that it is not hung."""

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

from randori.base.code_bundle import CodeBundle
from randori.base.errors import RandoriError
from randori.base.version import __version__
from randori.distributed import cluster

_NAMESPACE = "randori"


class Failure(NamedTuple):
    """A call's answer when it raised. Trying again would not mend a `deliberate` error."""

    trace: str
    deliberate: RandoriError | None = None


class Heartbeat:
    """A count in the cluster's key store, which rises unless work has stopped making progress.

    Calls run on the main thread, as many simulators need, so a hung one could not answer another.
    """

    def __init__(self, key: str, period: float) -> None:
        self._key, self._period = key, period
        self._count, self._working = 0, False
        self._watched: Any = None
        self._thread = threading.get_ident()
        threading.Thread(target=self._publish, daemon=True).start()

    def beat(self) -> None:
        """Note some progress."""
        self._count += 1

    @contextlib.contextmanager
    def working(self, working: bool = True) -> Iterator[None]:
        """Mark work that must `beat`, or with False, a wait within it that need not."""
        before, self._working, self._thread = self._working, working, threading.get_ident()
        try:
            yield
        finally:
            self._working = before
            self.beat()

    def watch(self, env: Any) -> None:
        """Let each of `env`'s steps count as progress, unless they already do."""
        if env is self._watched:
            return
        self._watched, step = env, env.step

        def watched(actions: Any) -> Any:
            self._count += 1
            return step(actions)

        env.step = watched

    @staticmethod
    def read(key: str) -> tuple[int, str]:
        """The count, and where the work is."""
        found = _store()._internal_kv_get(key, namespace=_NAMESPACE)
        count, _, stack = (found or b"0").decode(errors="replace").partition("\n")
        return int(count), stack

    @staticmethod
    def erase(key: str) -> None:
        """Remove the count of a process that has gone."""
        _store()._internal_kv_del(key, namespace=_NAMESPACE)

    def _publish(self) -> None:
        published = -1
        while True:
            time.sleep(self._period)
            frame = None
            if self._working and self._count == published:
                frame = sys._current_frames().get(self._thread)
            stack = "".join(traceback.format_stack(frame, 50)) if frame else ""
            if not self._working or is_compiling(frame):  # That is slow, and does end.
                self.beat()
            published = self._count
            with contextlib.suppress(Exception):  # A silence says the rest.
                text = f"{published}\n{stack[-4000:]}".encode(errors="replace")
                _store()._internal_kv_put(self._key, text, namespace=_NAMESPACE)


class RayActor:
    """The Ray actor. A tenant is made from a `Heartbeat`, and has `close`."""

    def __init__(self, key: str, period: float) -> None:
        self._heartbeat = Heartbeat(key, period)
        self._tenant: Any = None

    def version(self) -> str:
        """Of Randori on this node."""
        return __version__

    def open(self, parcel: CodeBundle, threads: int) -> Failure | None:
        """Make the tenant."""
        with self._heartbeat.working():
            try:
                gc.disable()  # Searching PyTorch for cycles would be a fifth of the start.
                make = parcel.open(cluster.scratch())
                gc.freeze()
                gc.enable()
                if "torch" in sys.modules:
                    sys.modules["torch"].set_num_threads(threads)
                self._tenant = make(self._heartbeat)
            except BaseException as error:
                return failure(error)
        return None

    def call(self, method: str, *arguments: Any) -> Any:
        """One of the tenant's methods."""
        with self._heartbeat.working():
            try:
                return getattr(self._tenant, method)(*arguments)
            except BaseException as error:  # An environment that calls exit() has failed too.
                return failure(error)

    def close(self) -> None:
        """Close the tenant."""
        with contextlib.suppress(BaseException):
            self._tenant.close()


def is_compiling(frame: FrameType | None) -> bool:
    """Whether Numba's compiler is in the stack that ends at `frame`."""
    frames = traceback.walk_stack(frame) if frame else ()
    return any(str(each.f_globals.get("__name__")).startswith("numba.core.") for each, _ in frames)


def failure(error: BaseException) -> Failure:
    """`error` in a form that can be read anywhere."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    with contextlib.suppress(Exception):
        if isinstance(error, RandoriError) and type(error).__module__.startswith("randori."):
            return Failure(trace, pickle.loads(pickle.dumps(error)))
    return Failure(trace)


def _store() -> Any:
    from ray.experimental import internal_kv

    return internal_kv
