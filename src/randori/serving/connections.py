"""Bounds on HTTP connections: how many are open, for how long, and how long their headers are."""

import asyncio
import sys
import time
from collections import OrderedDict
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from randori.base.errors import UsageError
from randori.serving.limits import (
    BODY_SECONDS,
    HEADER_SECONDS,
    KEEP_ALIVE_SECONDS,
    MAX_CONNECTIONS,
    MAX_HEADER_BYTES,
)

ACCEPTED_AT_ONCE = 16  # In one turn of the event loop. It takes a few more to close any excess.
_RESERVED_FILES = 256  # For that excess, and for checkpoints, logs and trackers.


def max_connections(requested: int | None) -> int:
    """The limit on open connections. The process's limit on open files is raised to suit."""
    count = requested or MAX_CONNECTIONS
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        files = count + _RESERVED_FILES
        if hard != resource.RLIM_INFINITY and hard < files:
            files = hard
            count = max(hard - _RESERVED_FILES, hard // 4)
        if requested is not None and count < requested:
            raise UsageError(
                f"This process may open {hard:,} files, which leaves room for {count:,} "
                "connections. Lower the limit `connections`, or raise `ulimit -n`."
            )
        if soft != resource.RLIM_INFINITY and soft < files:
            resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return count


class Connections:
    """The open connections. Past the `limit`, a new one evicts one that has long been silent."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        # Those that have never had a reply, and the rest. The longest silent comes first.
        self._new: OrderedDict[HttpConnection, None] = OrderedDict()
        self._answered: OrderedDict[HttpConnection, None] = OrderedDict()

    def add(self, connection: "HttpConnection") -> None:
        """Track a new connection, evicting another if the limit is reached."""
        if len(self._new) + len(self._answered) >= self._limit:
            # New ones keep a share, or each would displace the last before it could be heard.
            crowded = len(self._new) > self._limit // 4
            self._drop(next(iter(self._new if crowded else self._answered)))
        self._new[connection] = None

    def note_reply(self, connection: "HttpConnection") -> None:
        """Make `connection` the last to be evicted."""
        if connection in self._new or connection in self._answered:
            self.discard(connection)
            self._answered[connection] = None

    def discard(self, connection: "HttpConnection") -> None:
        """Forget a connection that has closed."""
        self._new.pop(connection, None)
        self._answered.pop(connection, None)

    def expire(self, now: float) -> None:
        """Drop those whose clients have kept the server waiting for too long."""
        for connection in [*self._new, *self._answered]:
            if connection.expires_at < now and not connection.awaits_reply:
                self._drop(connection)

    def _drop(self, connection: "HttpConnection") -> None:
        self.discard(connection)
        connection.transport.abort()  # close() would wait for the client to read.


class HttpConnection(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with the deadline and the limit on headers that it lacks."""

    def __init__(self, connections: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._connections = connections
        self._header_bytes = 0  # Received since the last bytes of a body.
        self.expires_at = time.monotonic() + HEADER_SECONDS

    @property
    def awaits_reply(self) -> bool:
        """Whether it is the server that keeps the client waiting."""
        cycle = self.cycle
        request_is_complete = cycle is not None and not (cycle.more_body or cycle.response_complete)
        return request_is_complete and not self.flow.write_paused

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._header_bytes += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        if self._header_bytes > MAX_HEADER_BYTES:
            self.transport.abort()

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            # The route refuses a slow body itself, and says why.
            self.expires_at = time.monotonic() + 2 * BODY_SECONDS
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self.expires_at = time.monotonic() + KEEP_ALIVE_SECONDS
        self._connections.note_reply(self)
        super().on_response_complete()

    def _parse(self, data: bytes) -> None:
        """The parser skips the body of a request that offers an upgrade, as `curl --http2` does.

        No upgrade is taken, so such a request is parsed again without the offer.
        """
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                method, version = self.parser.get_method(), self.parser.get_http_version()
                if method == b"CONNECT":
                    raise httptools.HttpParserError from None
                lines = [b"%s %s HTTP/%s" % (method, self.url, version.encode())]
                lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
                data = b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
                self.parser = httptools.HttpRequestParser(self)
