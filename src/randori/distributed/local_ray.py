"""A private Ray, which listens on loopback alone and ends with the process that asked for it.

It is started by a keeper process. So the user's process never has Ray's `HOME`, a terminal's
signals do not reach the daemons while the run is being saved, and even after `kill -9` someone is
left to end every process and remove every file.
"""

import contextlib
import ctypes
import json
import os
import secrets
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from randori.base.errors import RandoriError

# Unless this is 0, a Ray under `uv run` uploads the working folder and has uv start each worker.
UV_HOOK = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
_LONGEST_FOLDER = 20  # Ray's sockets lie 80 characters deeper, and a socket's path has 107 at most.
_BECOME_SUBREAPER = 36  # PR_SET_CHILD_SUBREAPER
_HOMES = ("HOME", "USERPROFILE")
_REGISTER_SECONDS = 30

# Only the daemons need the private home. A runtime environment could give workers the real one
# back, but each would then import Ray twice.
_WORKER_FILE = "default_worker.py"
_WORKER_SCRIPT = """\
import os, runpy
for name, real in {homes!a}.items():
    if os.environ.get(name) == os.path.dirname(__file__):
        del os.environ[name]
        os.environ.update({{}} if real is None else {{name: real}})
runpy.run_module("ray._private.workers.default_worker", run_name="__main__", alter_sys=True)
"""


def confinement(folder: Path) -> dict[str, str]:
    """The variables that keep Ray's daemons on loopback and their files in `folder`."""
    # Without this file in its home, Ray asks cloud metadata addresses where it is, whatever else
    # is turned off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n", "utf-8")
    return {
        **dict.fromkeys(_HOMES, str(folder)),
        "PYTHONUSERBASE": site.getuserbase(),  # Packages in the real home must still be found.
        "RAY_TMPDIR": str(folder),
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this means loopback.
        UV_HOOK: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        "RAY_enable_worker_prestart": "0",  # One for each core, needed or not.
        "RAY_prestart_worker_first_driver": "0",
    }


def short_folder() -> Path:
    """A new folder that only this user can open, with a path short enough for Ray."""
    too_long = len(tempfile.gettempdir()) > _LONGEST_FOLDER - 6 and os.name == "posix"
    return Path(tempfile.mkdtemp(prefix="randori-", dir="/tmp" if too_long else None))


class PrivateRay:
    """Begins to start a Ray that declares `cpus`. Close it."""

    def __init__(self, cpus: int) -> None:
        self._folder = short_folder()
        variables = confinement(self._folder)
        self.token = variables["RAY_AUTH_TOKEN"]
        homes = {name: os.environ.get(name) for name in _HOMES}
        (self._folder / _WORKER_FILE).write_text(_WORKER_SCRIPT.format(homes=homes), "utf-8")
        with (self._folder / "keeper.log").open("wb") as log:
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(cpus), str(os.getpid())],
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # For Windows.
            )

    def address(self) -> str:
        """Wait until it has started."""
        assert self._keeper.stdout is not None
        reply = json.loads(self._keeper.stdout.readline() or "{}")
        if "address" not in reply:
            log = self._folder / "keeper.log"
            why = reply.get("error") or (log.read_text("utf-8", "replace") if log.exists() else "")
            raise RandoriError(f"Ray could not start on this machine. {why[-2000:]}")
        return str(reply["address"])

    def close(self) -> None:
        """End its processes, and wait until they are gone."""
        if os.name == "posix":  # On Windows this would kill it, so it only sees its input end.
            self._keeper.terminate()
        self._keeper.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)


def _keep(cpus: int, parent: int) -> None:
    with contextlib.suppress(OSError, AttributeError, TypeError):  # Only Linux has it.
        ctypes.CDLL(None).prctl(_BECOME_SUBREAPER, 1, 0, 0, 0)  # Orphans become our children.
    replies = os.fdopen(os.dup(1), "w", encoding="ascii")
    os.dup2(2, 1)

    def stop(*_: Any) -> None:
        raise SystemExit

    def reply(**fields: str) -> None:
        with contextlib.suppress(OSError):
            print(json.dumps(fields), file=replies, flush=True)

    try:
        signal.signal(signal.SIGTERM, stop)
        import ray

        _adapt_node()
        started = ray.init(
            address="local", num_cpus=cpus, include_dashboard=False, log_to_driver=False
        )
        reply(address=started.address_info["gcs_address"])
        # A forked child of the parent may hold the pipe open, so watch the parent too.
        listener = threading.Thread(target=os.read, args=(0, 1), daemon=True)
        listener.start()
        while listener.is_alive() and (os.name != "posix" or os.getppid() == parent):
            listener.join(0.25)
    except Exception as error:
        reply(error=f"{type(error).__name__}: {error}")
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _kill_descendants()
        shutil.rmtree(os.environ["RAY_TMPDIR"], ignore_errors=True)
        os._exit(0)  # Ray's own exit would wait for the daemons that have just gone.


def _adapt_node() -> None:
    """Have the node that this process starts use our workers' script, and start sooner."""
    from ray._private.node import Node

    start = Node.start_ray_processes

    def start_and_wait(node: Any) -> None:
        node._ray_params.worker_path = str(Path(os.environ["RAY_TMPDIR"], _WORKER_FILE))
        start(node)
        deadline = time.monotonic() + _REGISTER_SECONDS
        while not node.get_gcs_client().get_all_node_info() and time.monotonic() < deadline:
            time.sleep(0.02)  # Ray itself looks once a second.

    Node.start_ray_processes = start_and_wait
    # One machine has no use for the autoscaler, and with no dashboard the other daemon would only
    # gather usage statistics. They are a quarter of the start.
    Node.start_monitor = Node.start_api_server = lambda *_, **__: None


def _kill_descendants() -> None:
    import psutil

    for _ in range(10):  # Any of them may have been starting another.
        found = psutil.Process().children(recursive=True)
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(found, timeout=1)


if __name__ == "__main__":
    _keep(int(sys.argv[1]), int(sys.argv[2]))
