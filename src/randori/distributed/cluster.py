"""This process's one connection to Ray: made by the user, to a cluster, or to a private Ray."""

import atexit
import contextlib
import importlib.util
import logging
import math
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from randori.base.errors import RandoriError, UsageError, brief, missing_extra
from randori.base.threads import cores
from randori.distributed.local_ray import UV_HOOK, PrivateRay
from randori.distributed.placement import Placement

_CONNECT_SECONDS, _JOIN_SECONDS = 10, 30
MAX_CALLS = 100_000  # Concurrent calls that one asyncio actor may hold.


def import_ray() -> Any:
    """The `ray` module, or an error that says how to install it."""
    try:
        import ray
    except ModuleNotFoundError as error:
        if error.name != "ray":
            raise
        raise missing_extra("ray", "Workers and queues need Ray") from None
    return ray


class _Connection:
    """A reference-counted connection. One that the user made is never closed."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.ref_count = 0
        self.stack: contextlib.ExitStack | None = None
        self.private = False
        self.address: str | None = None
        self.prestarted: PrivateRay | None = None  # Starting, and not yet joined.

    def open(self, placement: Placement, spare_cpus: float | None) -> None:
        with contextlib.ExitStack() as stack:
            address = _address_of(placement)
            if address is None:
                private_ray = self.prestarted or _start_private(placement, spare_cpus)
                self.prestarted = None
                _join_private(private_ray, stack)
            else:
                _join_cluster(address, stack)
            self.stack = stack.pop_all()
        self.address = address
        self.private = address is None
        atexit.register(self.close)

    def close(self) -> None:
        stack, self.stack = self.stack, None
        self.private = False
        self.address = None
        atexit.unregister(self.close)
        if stack is not None:
            stack.close()


_connection = _Connection()


@contextlib.contextmanager
def connected(placement: Placement) -> Iterator[None]:
    """A context in which this process is connected to the Ray that `placement` names.

    With no address, that is the one that it is already connected to, or else its Ray job's, or else
    a private one.
    """
    with _connection.lock:
        _ensure_connected(placement)
        _connection.ref_count += 1
    try:
        yield
    finally:
        with _connection.lock:
            _connection.ref_count -= 1
            if _connection.ref_count == 0:
                _connection.close()


@contextlib.contextmanager
def starting_early(placement: Placement) -> Iterator[None]:
    """A context that starts any private Ray that `placement` needs, in the background."""
    wanted = placement.needs_ray and _address_of(placement) is None and "ray" not in sys.modules
    if wanted and importlib.util.find_spec("ray") is not None:
        _connection.prestarted = _start_private(placement, None)
    try:
        yield
    finally:
        unused, _connection.prestarted = _connection.prestarted, None
        if unused is not None:
            unused.close()


def stay_connected(placement: Placement, spare_cpus: float = 0) -> None:
    """Connect until this process ends. A new private Ray gets `spare_cpus` extra CPUs."""
    with _connection.lock:
        _ensure_connected(placement, spare_cpus)
        _connection.ref_count += 1


def job_address() -> str | None:
    """The address of the cluster on which `ray job submit` started this program, if it did."""
    return os.environ.get("RAY_ADDRESS") if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ else None


def is_private() -> bool:
    """Whether the Ray that this process is on is one that Randori started."""
    return _connection.private


def set_private(private: bool) -> None:
    """Set `is_private` in a Ray worker process, to match its driver's."""
    _connection.private = private


def is_connected() -> bool:
    """Whether Ray can be called. If it is not, any call would start one with Ray's defaults."""
    return "ray" in sys.modules and bool(import_ray().is_initialized())


def require_connection() -> None:
    """Raise an error unless `is_connected`."""
    if not is_connected():
        raise RandoriError("Ray was shut down while its workers were in use.")


def start_here(actor_class: type, *args: Any) -> Any:
    """An actor of the asyncio `actor_class`, pinned to this node so that it outlasts the others."""
    ray = import_ray()
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"num_cpus": 0, "max_concurrency": MAX_CALLS, "enable_task_events": False}
    return ray.remote(actor_class).options(scheduling_strategy=here, **options).remote(*args)


def session_folder() -> Path:
    """This node's Ray session folder, where code bundles are unpacked."""
    return Path(import_ray()._private.worker._global_node.get_session_dir_path())


def kill(actor: Any) -> None:
    """Kill an actor, if Ray is still running."""
    if is_connected():
        import_ray().kill(actor)


def _ensure_connected(placement: Placement, spare_cpus: float | None = None) -> None:
    ray = import_ray()
    address = placement.address
    if not ray.is_initialized():
        _connection.close()  # The user may have called ray.shutdown().
        _connection.open(placement, spare_cpus)
    elif address not in (None, _connection.address):
        present = ray.get_runtime_context().gcs_address
        if _connection.private or address not in ("auto", present):
            raise UsageError(
                f"This process is already connected to the Ray cluster at {present}, and can join "
                "only one. Leave `address` out, or call ray.init() with it before anything else "
                "starts Ray."
            )


def _address_of(placement: Placement) -> str | None:
    return job_address() if placement.address is None else placement.address


def _start_private(placement: Placement, spare_cpus: float | None) -> PrivateRay:
    """`spare_cpus` is None if the Ray is for this placement's processes alone."""
    placement.require_memory()
    cpus = (spare_cpus or 0) + sum(role.cpus for role in placement.roles)
    roles = placement.roles
    are_small = all(role.cpus <= 1 and not role.gpus for role in roles)
    forks = bool(roles) and are_small and spare_cpus is None
    return PrivateRay(max(math.ceil(cpus), cores()), forks)


def _join_private(private_ray: PrivateRay, stack: contextlib.ExitStack) -> None:
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    tokens = AuthenticationTokenLoader.instance()
    stack.callback(tokens.reset_cache)  # Last, when none of Ray's threads can still want one.
    stack.callback(private_ray.close)
    _disable_ray_constant("ENABLE_RAY_CLUSTER", stack)
    _disable_ray_constant(UV_HOOK, stack)
    with _env_vars({"RAY_AUTH_TOKEN": private_ray.token}):
        tokens.reset_cache()
        _join(private_ray.address(), stack)


def _join_cluster(address: Any, stack: contextlib.ExitStack) -> None:
    if address != "auto":
        _require_listener(address)
    _require_answer(address)
    if UV_HOOK not in os.environ:
        _disable_ray_constant(UV_HOOK, stack)
    try:
        _join(address, stack)
    except Exception as error:  # Ray refuses in many ways.
        reason = " ".join(str(error.__cause__ or error).split()).partition(". To connect")[0][:300]
        raise UsageError(
            f"Could not join the Ray cluster at {address}. Run this on one of its nodes, with the "
            f"same Ray and Python, and with its token in RAY_AUTH_TOKEN. Ray says: {reason}"
        ) from None


def _disable_ray_constant(constant: str, stack: contextlib.ExitStack) -> None:
    """Ray reads its environment variables on import, which may be before we can set them."""
    from ray._private import ray_constants

    stack.callback(setattr, ray_constants, constant, getattr(ray_constants, constant))
    setattr(ray_constants, constant, False)


def _require_listener(address: Any) -> None:
    parts = re.fullmatch(r"\[?([\w.:-]+?)\]?:([0-9]{1,5})", str(address))
    if parts is None or int(parts[2]) > 65535:
        raise UsageError(
            f"`address` must be the head node's HOST:PORT, or auto, not {brief(address)}. Ray "
            "Client's ray:// is not supported: run this on one of the cluster's nodes."
        )
    try:
        socket.create_connection((parts[1], int(parts[2])), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"Nothing answers at {address} ({error}). Give the address that `ray start --head` "
            "printed."
        ) from None


def _require_answer(address: str) -> None:
    """Try joining from a subprocess first, since Ray can retry for minutes and ignore Ctrl-C."""
    script = "import ray, sys; ray.init(sys.argv[1])"
    try:
        command = [sys.executable, "-P", "-c", script, address]
        env = os.environ | {UV_HOOK: "0"}
        subprocess.run(command, env=env, capture_output=True, timeout=_JOIN_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise UsageError(
            f"No Ray answered at {address} in {_JOIN_SECONDS} s. Run this on one of the cluster's "
            "nodes, with the address that `ray start --head` printed, and not its dashboard's."
        ) from None


def _join(address: str, stack: contextlib.ExitStack) -> None:
    ray = import_ray()
    handler = signal.getsignal(signal.SIGTERM)
    if not sys.stderr.isatty():  # Ray colours what workers print, even in a file.
        stack.enter_context(_env_vars({"RAY_COLOR_PREFIX": "0"}))
    stack.callback(ray.shutdown)
    try:
        ray.init(address=address, logging_level=logging.ERROR)
    finally:  # Ray puts in a handler that exits at once.
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def _env_vars(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
