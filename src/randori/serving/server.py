"""Listens, and runs a desk until a signal comes."""

import asyncio
import contextlib
import functools
import gc
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import uvicorn

from randori.agents.player import ActInput
from randori.base.errors import UsageError, brief, whole_number
from randori.base.watchdog import hang_up
from randori.maths.rng import spawn
from randori.players.user import UserPlayer
from randori.serving.app import build_app
from randori.serving.auth import AuthMiddleware, is_loopback
from randori.serving.connections import (
    ACCEPTED_AT_ONCE,
    Connections,
    HttpConnection,
    max_connections,
)
from randori.serving.limits import GRACE_SECONDS, KEEP_ALIVE_SECONDS
from randori.serving.policy_server import PolicyServer

_TOKEN = "RANDORI_TOKEN"
_BACKLOG = 2048

log = logging.getLogger(__name__)


class Server:
    """Holds its address from the start, so that a mistake in that shows before any work. Close it.

    Callers are kept waiting until `run`.
    """

    def __init__(self, host: str, port: int, connections: int | None = None) -> None:
        self._connections = Connections(max_connections(connections))
        self._token = os.fsencode(os.environ.get(_TOKEN, "").strip()) or None
        self._local, host = is_loopback(host), host.removeprefix("[").removesuffix("]")
        if self._token is None and not self._local:
            raise UsageError(
                f"Other machines could call {brief(host)}. Set the variable {_TOKEN} to a long "
                "secret, or leave --host out."
            )
        six, port = ":" in host, whole_number("port", port, 0, 65_535)
        try:
            family = socket.AF_INET6 if six else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        except (OSError, UnicodeError, TypeError) as error:
            why = (
                os.strerror(n) if (n := getattr(error, "errno", 0) or 0) > 0 else "no such address"
            )
            raise UsageError(
                f"Cannot listen on {brief(host)}, port {port}: {why}. Change --host or --port."
            ) from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{f'[{host}]' if six else host}:{self._socket.getsockname()[1]}"

    def run(
        self,
        policy_server: PolicyServer,
        beside: Callable[[threading.Event], object] | None = None,
        hurry: Callable[[], object] | None = None,
    ) -> None:
        """Serve until a signal, which is raised again afterwards, or until `beside` fails.

        `beside` runs on another thread. Once the requests in hand are done, its event is set and
        `hurry` is called, and it is waited for.
        """
        _rehearse(policy_server)
        config = uvicorn.Config(
            AuthMiddleware(
                build_app(policy_server, self._token is not None), self._token, self._local
            ),
            http=functools.partial(HttpConnection, self._connections),  # type: ignore[arg-type]
            backlog=ACCEPTED_AT_ONCE,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        server = _Uvicorn(config)
        gc.freeze()  # A search of all that has been imported would hold every reply up.
        fail = functools.partial(setattr, server, "should_exit", True)
        with _hanging_up_as_sigterm(), _running(beside, hurry, fail):
            log.warning("Serving at %s. Its routes are described at %s/docs.", self.url, self.url)
            with asyncio.Runner() as runner:  # Unlike its run(), this leaves Ctrl-C to uvicorn.
                runner.get_loop().run_until_complete(self._serve(server, policy_server))

    def close(self) -> None:
        """Free the address."""
        self._socket.close()

    async def _serve(self, server: uvicorn.Server, policy_server: PolicyServer) -> None:
        def sweep() -> None:
            asyncio.get_running_loop().call_later(
                min(policy_server.limits.idle_seconds / 4, 1) + 0.01, sweep
            )
            policy_server.expire()
            self._connections.expire(time.monotonic())

        sweep()
        await server.serve([self._socket])


class _Uvicorn(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio has one number for how many may wait and for how many it accepts at once.
        for each in sockets or []:
            each.listen(_BACKLOG)


@contextlib.contextmanager
def _hanging_up_as_sigterm() -> Iterator[None]:
    """Uvicorn leaves SIGHUP alone, so a closed terminal would end the process unsaved."""
    number = hang_up() if threading.current_thread() is threading.main_thread() else None
    with contextlib.ExitStack() as undo:
        if number is not None:
            before = signal.signal(number, lambda *_: signal.raise_signal(signal.SIGTERM))
            undo.callback(signal.signal, number, before or signal.SIG_DFL)
        yield


@contextlib.contextmanager
def _running(
    work: Callable[[threading.Event], object] | None,
    hurry: Callable[[], object] | None,
    on_failure: Callable[[], object],
) -> Iterator[None]:
    stopping = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        done = thread.submit(work or (lambda stopping: None), stopping)
        done.add_done_callback(lambda done: done.exception() and on_failure())
        try:
            yield
        finally:
            stopping.set()
            if hurry is not None:
                hurry()
            done.result()


def _rehearse(policy_server: PolicyServer) -> None:
    """Load the kernels now, and not while the first caller waits."""
    if isinstance(player := policy_server.named_player.player, UserPlayer):
        return
    for group in (wire.group for wire in policy_server.codecs):
        seen, row = group.observations.zeros(1), np.zeros(1, np.int64)
        for leaf, part in zip(
            group.observations.leaves, group.observations.parts(seen), strict=True
        ):
            part[...] = leaf.starts
        masks = np.ones((1, group.actions.edges[-1]), bool) if group.masked else None
        memory = np.zeros((1, player.memory_size), np.float32)
        streams = spawn(0, 1)
        player.choose(
            ActInput(group, row, row + group.seats[0], seen, masks, memory, streams, False)
        )
