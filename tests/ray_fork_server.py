"""Starts the workers of the tests' Ray as forks of one process that has imported PyTorch.

That saves three seconds for each. They still import Ray and Randori themselves, and share nothing
with the tests' process. The private Ray's tests cover workers that start as a user's do.

Ray runs this file in place of its `setup_worker.py`. That process hands its arguments, variables
and streams to the server, and lasts as long as the fork does.
"""

import argparse
import contextlib
import gc
import json
import os
import pickle
import runpy
import select
import signal
import socket
import subprocess
import sys

_SOCKET = "fork-server"


@contextlib.contextmanager
def serving(folder):
    """Runs the server for the Ray whose RAY_TMPDIR is `folder`. Gives the options for a node."""
    if sys.platform != "linux":  # Apple's libraries do not survive a fork.
        yield {}
        return
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/{_SOCKET}")
        listener.listen()
        command = [sys.executable, "-P", __file__, "--serve", str(listener.fileno())]
        server = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
    with server:  # It ends when its input does, even if this process is killed.
        yield {"setup_worker_path": __file__}


def _serve(listener):
    """Returns only in a fork, with the connection that asked for it."""
    import gymnasium  # noqa: F401
    import numba  # noqa: F401
    import numpy as np
    import torch

    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that no fork is left as a zombie.
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            os.setpgid(0, 0)  # Ray may kill a worker's whole group.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            np.random.seed()  # noqa: NPY002
            torch.seed()
            return connection
        connection.close()
    os._exit(0)


def _become_worker(connection):
    for number, stream in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(stream, number)
        os.close(stream)
    with connection.makefile("rb") as request:
        arguments, variables, folder = pickle.load(request)
    parser = argparse.ArgumentParser()
    parser.add_argument("--language")
    parser.add_argument("--serialized-runtime-env-context", dest="context", default="{}")
    setup, sys.argv = parser.parse_known_args(arguments)
    os.environ.clear()
    os.environ.update(variables | json.loads(setup.context).get("env_vars", {}))
    os.chdir(folder)
    runpy.run_path(sys.argv[0], run_name="__main__")


def _ask_for_worker():
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"{os.environ['RAY_TMPDIR']}/{_SOCKET}")
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(pickle.dumps((sys.argv[1:], dict(os.environ), os.getcwd())))  # noqa: PTH109
        connection.recv(1)


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        _become_worker(_serve(socket.socket(fileno=int(sys.argv[2]))))
    else:
        _ask_for_worker()
