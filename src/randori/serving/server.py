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

import uvicorn
from starlette.types import ASGIApp

from randori.base.errors import UsageError, brief, whole_number
from randori.base.watchdog import hang_up
from randori.serving.app import AuthMiddleware, is_loopback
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
    """An HTTP server behind the guards of `AuthMiddleware`. Close it.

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

    @property
    def has_token(self) -> bool:
        """Whether requests need one."""
        return self._token is not None

    def run(
        self,
        app: ASGIApp,
        greeting: str,
        *,
        page: str | None = None,
        policy_server: PolicyServer | None = None,
        background: Callable[[threading.Event], object] | None = None,
        interrupt_background: Callable[[], object] | None = None,
    ) -> None:
        """Serve until a signal, which is raised again afterwards, or until `background` fails.

        `background` runs on another thread. Once the last requests are answered, its event is set,
        `interrupt_background` is called, and it is waited for. The idle episodes of `policy_server`
        are closed as they expire.
        """
        config = uvicorn.Config(
            AuthMiddleware(app, self._token, self._local, page),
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
            log.warning("%s", greeting)
            with asyncio.Runner() as runner:  # Unlike its run(), this leaves Ctrl-C to uvicorn.
                runner.get_loop().run_until_complete(self._serve(server, policy_server))

    def close(self) -> None:
        """Free the address."""
        self._socket.close()

    async def _serve(self, server: uvicorn.Server, policy_server: PolicyServer | None) -> None:
        seconds = min(policy_server.limits.idle_seconds / 4, 1) if policy_server else 1

        def expire_idle() -> None:
            asyncio.get_running_loop().call_later(seconds + 0.01, expire_idle)
            if policy_server is not None:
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
