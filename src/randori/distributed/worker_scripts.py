"""The scripts that start the worker processes of a private Ray, in place of Ray's own."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from randori.distributed import fork_server

HOME_VARIABLES = ("HOME", "USERPROFILE")
WORKER_FILE = "default_worker.py"
_SERVER_FILE, _SOCKET_FILE = "fork_server.py", "forks"
_RAY_WORKER = "ray._private.workers.default_worker"

# Only the daemons need the private home. A runtime environment could give workers the real one
# back, but each would then import Ray twice.
_SCRIPT = """\
import os, runpy, sys
for name, real in {homes!a}.items():
    if os.environ.get(name) == os.path.dirname(__file__):
        del os.environ[name]
        os.environ.update({{}} if real is None else {{name: real}})
runpy.run_path({fork_server!a}){call}
runpy.run_module({ray_worker!a}, run_name="__main__", alter_sys=True)
"""


def write(folder: Path) -> None:
    """Write the scripts into Ray's private home. Call this from a process that has the real one."""
    homes = {name: os.environ.get(name) for name in HOME_VARIABLES}
    imports = str(Path(__file__).parents[2]), ("ray", "randori.training.rollout_worker")
    calls = {
        WORKER_FILE: f"['hand_over']({str(folder / _SOCKET_FILE)!a})",
        _SERVER_FILE: f"['serve'](int(sys.argv[1]), *{imports!a})",
    }
    for name, call in calls.items():
        parts = {"fork_server": fork_server.__file__, "ray_worker": _RAY_WORKER, "call": call}
        (folder / name).write_text(_SCRIPT.format(homes=homes, **parts), "utf-8")


@contextlib.contextmanager
def forking(folder: Path) -> Iterator[None]:
    """A context in which a fork server starts the workers whose scripts are in `folder`."""
    if not fork_server.IS_AVAILABLE:
        yield
        return
    with fork_server.listen(folder / _SOCKET_FILE) as listener:
        server = subprocess.Popen(
            [sys.executable, "-P", folder / _SERVER_FILE, str(listener.fileno())],
            stdin=subprocess.PIPE,
            env={"OMP_NUM_THREADS": "1", **os.environ},  # As Ray sets it for one core.
            pass_fds=[listener.fileno()],
        )
    with server:  # It ends when its input does, even if this process is killed.
        yield
