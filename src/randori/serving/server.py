"""The listening socket and the uvicorn server, which run until a signal comes."""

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
from randori.serving.app import AuthMiddleware, build_app, is_loopback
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
    """An HTTP server for a `PolicyServer`. Close it.

    It binds its address at once, so that a mistake in that shows before any work. Clients wait
    until `run`.
    """

    def __init__(self, host: str, port: int, connections: int | None = None) -> None:
        self._connections = Connections(max_connections(connections))
        self._token = os.fsencode(os.environ.get(_TOKEN, "").strip()) or None
        self._local = is_loopback(host)
        host = host.removeprefix("[").removesuffix("]")
        if self._token is None and not self._local:
            raise UsageError(
                f"Other machines could call {brief(host)}. Set the variable {_TOKEN} to a long "
                "secret, or leave --host out."
            )
        is_ipv6 = ":" in host
        port = whole_number("port", port, 0, 65_535)
        try:
            family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        except (OSError, UnicodeError, TypeError) as error:
            errno = getattr(error, "errno", None) or 0
            reason = os.strerror(errno) if errno > 0 else "no such address"
            raise UsageError(
                f"Cannot listen on {brief(host)}, port {port}: {reason}. Change --host or --port."
            ) from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url_host = f"[{host}]" if is_ipv6 else host
        self.url = f"http://{url_host}:{self._socket.getsockname()[1]}"

    def run(
        self,
        policy_server: PolicyServer,
        background: Callable[[threading.Event], object] | None = None,
        interrupt_background: Callable[[], object] | None = None,
    ) -> None:
        """Serve until a signal, which is raised again afterwards, or until `background` fails.

        `background` runs on another thread. Once the last requests are answered, its event is set,
        `interrupt_background` is called, and it is waited for.
        """
        _warm_up(policy_server)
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
        gc.freeze()  # A full collection of everything imported would delay every reply.
        fail = functools.partial(setattr, server, "should_exit", True)
        with _sighup_as_sigterm(), _in_background(background, interrupt_background, fail):
            log.warning("Serving at %s. Its routes are described at %s/docs.", self.url, self.url)
            with asyncio.Runner() as runner:  # Unlike its run(), this leaves Ctrl-C to uvicorn.
                runner.get_loop().run_until_complete(self._serve(server, policy_server))

    def close(self) -> None:
        """Free the address."""
        self._socket.close()

    async def _serve(self, server: uvicorn.Server, policy_server: PolicyServer) -> None:
        def expire_idle() -> None:
            asyncio.get_running_loop().call_later(
                min(policy_server.limits.idle_seconds / 4, 1) + 0.01, expire_idle
            )
            policy_server.expire()
            self._connections.expire(time.monotonic())

        expire_idle()
        await server.serve([self._socket])


class _Uvicorn(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio has one number for how many may wait and for how many it accepts at once.
        for each in sockets or []:
            each.listen(_BACKLOG)


@contextlib.contextmanager
def _sighup_as_sigterm() -> Iterator[None]:
    """Uvicorn leaves SIGHUP alone, so a closed terminal would end the process unsaved."""
    sighup = hang_up() if threading.current_thread() is threading.main_thread() else None
    with contextlib.ExitStack() as undo:
        if sighup is not None:
            previous_handler = signal.signal(sighup, lambda *_: signal.raise_signal(signal.SIGTERM))
            undo.callback(signal.signal, sighup, previous_handler or signal.SIG_DFL)
        yield


@contextlib.contextmanager
def _in_background(
    background: Callable[[threading.Event], object] | None,
    interrupt_background: Callable[[], object] | None,
    on_failure: Callable[[], object],
) -> Iterator[None]:
    stopping = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        done = thread.submit(background or (lambda stopping: None), stopping)
        done.add_done_callback(lambda done: done.exception() and on_failure())
        try:
            yield
        finally:
            stopping.set()
            if interrupt_background is not None:
                interrupt_background()
            done.result()


def _warm_up(policy_server: PolicyServer) -> None:
    """Load the kernels now, and not while the first client waits."""
    player = policy_server.named_player.player
    if isinstance(player, UserPlayer):
        return
    for codec in policy_server.codecs:
        group = codec.group
        obs = group.observations.zeros(1)
        for leaf, part in zip(
            group.observations.leaves, group.observations.parts(obs), strict=True
        ):
            part[...] = leaf.starts
        copies = np.zeros(1, np.int64)
        seats = copies + group.seats[0]
        masks = np.ones((1, group.actions.edges[-1]), bool) if group.masked else None
        memory = np.zeros((1, player.memory_size), np.float32)
        player.choose(ActInput(group, copies, seats, obs, masks, memory, spawn(0, 1), False))
