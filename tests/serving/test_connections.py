"""Connections that say nothing, say it slowly, or offer an upgrade."""

import asyncio
import contextlib
import json
import socket
import sys
import time

import pytest
import server_processes
import uvicorn
from helpers import checkpoints
from uvicorn.server import ServerState

from randori.client import Client
from randori.serving.connections import Connections, HttpConnection

UNDER_ULIMIT = (
    "import resource, runpy; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)); "
    "runpy.run_module('randori', run_name='__main__')"
)
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
POST = b"POST / HTTP/1.1\r\nHost: localhost\r\n"


@pytest.mark.slow
def test_more_silent_connections_than_files_stop_neither_clients_nor_saving(monkeypatch, tmp_path):
    monkeypatch.setattr(server_processes, "COMMAND", [sys.executable, "-c", UNDER_ULIMIT])
    run = tmp_path / "run"
    quick = "--set", "envs=1", "--set", "rollout=8", "--set", "checkpoint_seconds=0"
    with contextlib.ExitStack() as held:
        server = held.enter_context(
            server_processes.serving("--learn", "ppo", "--spaces", "cartpole", "--out", run, *quick)
        )
        earlier = held.enter_context(Client(server.url, patience=0))
        episodes = [earlier.start()]
        for _ in range(300):
            held.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        episodes.append(held.enter_context(Client(server.url, patience=0)).start())
        while earlier.health()["iteration"] < 2:
            for episode in episodes * (earlier.health()["queued_steps"] < 8):
                episode.act([0, 0, 0, 0], reward=1)
        assert server.stop() == 130
    assert int(checkpoints(run)[-1]) >= 2


async def echo(scope, receive, send):
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body")
    length = [(b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": length})
    await send({"type": "http.response.body", "body": body})


async def connect(connections):
    """The server's end, and the client's reader and writer."""
    config = uvicorn.Config(echo, lifespan="off", ws="none", log_config=None)
    own = HttpConnection(connections, config=config, server_state=ServerState(), app_state={})
    near, far = socket.socketpair()
    await asyncio.get_running_loop().connect_accepted_socket(lambda: own, near)
    return own, *await asyncio.open_connection(sock=far)


@pytest.mark.parametrize("piece", [1, 50, 1000])
@pytest.mark.parametrize(
    "rest",
    [
        b'Content-Length: 16\r\n\r\n{"train": false}',
        b'Transfer-Encoding: chunked\r\n\r\n10\r\n{"train": false}\r\n0\r\n\r\n',
    ],
)
def test_an_offer_to_upgrade_keeps_its_body_and_its_connection(rest, piece):
    async def call():
        own, reader, writer = await connect(Connections(4))
        request = POST + H2C + rest
        for _ in range(2):
            for first in range(0, len(request), piece):
                own.data_received(request[first : first + piece])
            assert b"content-length: 16" in await reader.readuntil(b"\r\n\r\n")
            assert json.loads(await reader.readexactly(16)) == {"train": False}
        own.transport.abort()
        writer.close()

    asyncio.run(call())


@pytest.mark.parametrize(
    ("sent", "seconds"),
    [
        (b"", 30),
        (POST, 30),
        (POST + b"Content-Length: 9\r\n\r\n{", 60),
        (POST + b"\r\n", 75),
        (POST + b"\r\n" + POST, 75),
    ],
)
def test_a_connection_that_keeps_the_server_waiting_is_dropped(sent, seconds):
    async def wait():
        connections, began = Connections(4), time.monotonic()
        own, reader, writer = await connect(connections)
        own.data_received(sent)
        if seconds == 75:
            await reader.readuntil(b"\r\n\r\n")
        connections.expire(began + seconds - 1)
        assert not own.transport.is_closing()
        connections.expire(time.monotonic() + seconds + 1)
        assert await reader.read() == b""
        writer.close()

    asyncio.run(wait())


def test_a_request_that_waits_for_a_slow_player_is_not_dropped():
    async def wait():
        own, reader, writer = await connect(connections := Connections(4))
        own.data_received(POST + b"\r\n")
        connections.expire(time.monotonic() + 1000)
        assert b"200" in await reader.readline()
        own.transport.abort()
        writer.close()

    asyncio.run(wait())
