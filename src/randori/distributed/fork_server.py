"""A server that starts Ray's workers as forks of one process that has done their imports.

Importing Ray and PyTorch is most of a worker's start, and much of its memory. The process that Ray
starts gives the server its arguments, variables and streams, and lasts as long as the fork does.
That process loads this file alone, so it imports only the standard library.
"""

import gc
import importlib
import os
import pickle
import select
import signal
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

IS_AVAILABLE = sys.platform == "linux"  # Apple's libraries do not survive a fork.
_MAX_WAIT_SECONDS = 30  # Ray gives a worker 60 to start.


def listen(path: Path) -> socket.socket:
    """The socket to give to `serve`. Requests wait there until the imports are done."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen(socket.SOMAXCONN)
    return listener


def serve(descriptor: int, package_folder: str, modules: Sequence[str]) -> None:
    """Import `modules`, and fork for each request until standard input ends.

    Randori comes from `package_folder`, as the trainer's did. This returns only in a fork, which
    has then taken the place of the process that asked.
    """
    listener = socket.socket(fileno=descriptor)
    gc.disable()
    sys.path.insert(0, package_folder)
    importlib.import_module("randori")
    sys.path.remove(package_folder)
    for name in modules:
        importlib.import_module(name)
    gc.freeze()  # Or each fork's collector would copy the pages that they share.
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that no fork is left as a zombie.
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            _take_over(connection)
            return
        connection.close()
    os._exit(0)


def _take_over(connection: socket.socket) -> None:
    os.setpgid(0, 0)  # Ray may kill a worker's whole group.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, stream in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(stream, number)
        os.close(stream)
    with connection.makefile("rb") as request:
        sys.argv, variables, folder = pickle.load(request)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    # An environment may use the global generators, which must differ between the workers. Python's
    # own is seeded again by the fork.
    importlib.import_module("numpy.random").seed()
    importlib.import_module("torch").seed()
    connection.sendall(b".")
    connection.detach()  # It stays open until this process ends.


def hand_over(path: str) -> None:
    """Have a fork take this process's place, and exit when it does.

    If no server answers at `path`, this returns and the caller must do the work.
    """
    if not IS_AVAILABLE:
        return
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.settimeout(_MAX_WAIT_SECONDS)
            connection.connect(path)
            socket.send_fds(connection, [b"."], [0, 1, 2])
            connection.sendall(pickle.dumps((sys.argv, dict(os.environ), str(Path.cwd()))))
            has_taken_over = bool(connection.recv(1))
        except OSError:
            return
        if has_taken_over:
            connection.settimeout(None)
            connection.recv(1)
            os._exit(0)
