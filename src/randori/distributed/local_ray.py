"""A private Ray, which listens only on loopback and ends with the process that asked for it.

A supervisor process starts it. So the user's process never has Ray's `HOME`, a terminal's signals
do not reach the daemons while the run is being saved, and even after `kill -9` the supervisor is
left to end every process and remove every file.
"""

import contextlib
import ctypes
import os
import secrets
import shutil
import signal
import site
import tempfile
import threading
from pathlib import Path
from typing import Any

from randori.base.child_process import ChildProcess, Parent
from randori.base.errors import RandoriError
from randori.distributed import ray_node, worker_scripts

# Unless this is 0, a Ray under `uv run` uploads the working folder and has uv start each worker.
UV_HOOK = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
# Ray's sockets lie 80 characters deeper, and a socket's path has 107 at most.
_MAX_FOLDER_LENGTH = 20
_BECOME_SUBREAPER = 36  # PR_SET_CHILD_SUBREAPER
_LOG_FILE = "supervisor.log"


def loopback_env_vars(folder: Path) -> dict[str, str]:
    """The environment variables that keep Ray's daemons on loopback and their files in `folder`."""
    # Without this file in its home, Ray asks cloud metadata addresses where it is, whatever else
    # is turned off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n", "utf-8")
    return {
        **dict.fromkeys(worker_scripts.HOME_VARIABLES, str(folder)),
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
    too_long = len(tempfile.gettempdir()) > _MAX_FOLDER_LENGTH - 6 and os.name == "posix"
    return Path(tempfile.mkdtemp(prefix="randori-", dir="/tmp" if too_long else None))


class PrivateRay:
    """A single-node Ray with `cpus` CPUs, which starts in the background. Close it.

    With `forks`, its workers come from a fork server where they can. They must need one core and no
    GPU, since libraries are then imported before Ray has said what each may use.
    """

    def __init__(self, cpus: int, forks: bool = False) -> None:
        self._folder = short_folder()
        env_vars = loopback_env_vars(self._folder)
        self.token = env_vars["RAY_AUTH_TOKEN"]
        worker_scripts.write(self._folder)
        with (self._folder / _LOG_FILE).open("wb") as log, contextlib.ExitStack() as stack:
            terminal = []  # This process's standard error, where that can be passed on.
            with contextlib.suppress(OSError):
                if os.name == "posix":
                    terminal.append(os.dup(2))
                    stack.callback(os.close, *terminal)
            env = os.environ | env_vars
            self._supervisor = ChildProcess(
                _supervise, cpus, forks, terminal, env=env, stderr=log, pass_fds=terminal
            )

    def address(self) -> str:
        """Its address. This waits until it has started."""
        try:
            reply = self._supervisor.receive()
        except EOFError:
            reply = {}
        if "address" not in reply:
            log = self._folder / _LOG_FILE
            reason = reply.get("error") or (
                log.read_text("utf-8", "replace") if log.exists() else ""
            )
            raise RandoriError(f"Ray could not start on this machine. {reason[-2000:]}")
        return str(reply["address"])

    def close(self) -> None:
        """End its processes, and wait until they are gone."""
        self._supervisor.terminate()
        self._supervisor.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def _supervise(parent: Parent, cpus: int, forks: bool, terminal: list[int]) -> None:
    """The supervisor's main function: start Ray, wait for the parent to go, and clean up."""
    with contextlib.suppress(OSError, AttributeError, TypeError):  # Only Linux has it.
        ctypes.CDLL(None).prctl(_BECOME_SUBREAPER, 1, 0, 0, 0)  # Orphans become our children.

    def stop(*_: Any) -> None:
        raise SystemExit

    reporting = threading.Lock()  # It is taken for good before the raylet is killed on purpose.

    def report_death(log: str) -> None:
        # Ray ends every process that is connected to that raylet, with no word and no exception.
        text = (
            f"Ray's raylet died, which ends this program. Resume from its last checkpoint.\n{log}"
        )
        with reporting:
            for descriptor in terminal:
                os.write(descriptor, f"{text.strip()}\n".encode())

    stack = contextlib.ExitStack()  # It is never closed, since all its processes are killed.
    try:
        signal.signal(signal.SIGTERM, stop)
        if forks:
            stack.enter_context(worker_scripts.forking(Path(os.environ["RAY_TMPDIR"])))
        import ray

        ray_node.patch_startup(report_death)
        started = ray.init(
            address="local", num_cpus=cpus, include_dashboard=False, log_to_driver=False
        )
        parent.send({"address": started.address_info["gcs_address"]})
        parent.receive()  # It sends nothing, so this returns when it has gone.
    except Exception as error:
        parent.send({"error": f"{type(error).__name__}: {error}"})
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        reporting.acquire(timeout=1)
        _kill_descendants()
        shutil.rmtree(os.environ["RAY_TMPDIR"], ignore_errors=True)
        os._exit(0)  # Ray's own exit would wait for the daemons that have just gone.


def _kill_descendants() -> None:
    import psutil

    for _ in range(10):  # Any of them may have been starting another.
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)
