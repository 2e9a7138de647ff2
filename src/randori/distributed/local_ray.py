"""A private Ray, which listens only on loopback and ends with the process that asked for it.

A supervisor process starts it. So the user's process never has Ray's `HOME`, a terminal's signals
do not reach the daemons while the run is being saved, and even after `kill -9` the supervisor is
left to end every process and remove every file.

The changes to a node's startup use Ray's private interfaces, as do `cluster` and `Heartbeat`. That
is why the supported range of Ray versions is narrow.
"""

import contextlib
import ctypes
import importlib
import os
import secrets
import shutil
import signal
import site
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from randori.base.child_process import ChildProcess, Parent
from randori.base.errors import RandoriError
from randori.distributed import worker_scripts

# Unless this is 0, a Ray under `uv run` uploads the working folder and has uv start each worker.
UV_HOOK = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
_MAX_FOLDER_LENGTH = (
    20  # Ray's sockets lie 80 characters deeper, and a socket's path has 107 at most.
)
_BECOME_SUBREAPER = 36  # PR_SET_CHILD_SUBREAPER
_REGISTER_SECONDS = 30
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
        with (self._folder / _LOG_FILE).open("wb") as log:
            self._supervisor = ChildProcess(
                _supervise, cpus, forks, env=os.environ | env_vars, stderr=log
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


def _supervise(parent: Parent, cpus: int, forks: bool) -> None:
    """The supervisor's main function: start Ray, wait for the parent to go, and clean up."""
    with contextlib.suppress(OSError, AttributeError, TypeError):  # Only Linux has it.
        ctypes.CDLL(None).prctl(_BECOME_SUBREAPER, 1, 0, 0, 0)  # Orphans become our children.

    def stop(*_: Any) -> None:
        raise SystemExit

    stack = contextlib.ExitStack()  # It is never closed, since all its processes are killed.
    try:
        signal.signal(signal.SIGTERM, stop)
        if forks:
            stack.enter_context(worker_scripts.forking(Path(os.environ["RAY_TMPDIR"])))
        import ray

        _patch_node_startup()
        started = ray.init(
            address="local", num_cpus=cpus, include_dashboard=False, log_to_driver=False
        )
        parent.send({"address": started.address_info["gcs_address"]})
        parent.receive()  # It sends nothing, so this returns when it has gone.
    except Exception as error:
        parent.send({"error": f"{type(error).__name__}: {error}"})
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _kill_descendants()
        shutil.rmtree(os.environ["RAY_TMPDIR"], ignore_errors=True)
        os._exit(0)  # Ray's own exit would wait for the daemons that have just gone.


def _patch_node_startup() -> None:
    """Have the node that this process starts use our workers' script, and start sooner."""
    from ray._private.node import Node

    start = Node.start_ray_processes

    def start_and_wait(node: Any) -> None:
        node._ray_params.worker_path = str(
            Path(os.environ["RAY_TMPDIR"], worker_scripts.WORKER_FILE)
        )
        _leave_out_dashboard_agent(node)
        start(node)
        deadline = time.monotonic() + _REGISTER_SECONDS
        while not node.get_gcs_client().get_all_node_info() and time.monotonic() < deadline:
            time.sleep(0.02)  # Ray itself looks once a second.

    Node.start_ray_processes = start_and_wait
    Node.start_log_monitor = _monitor_logs_here  # type: ignore[assignment]
    # One machine has no use for the autoscaler, and with no dashboard the other daemon would only
    # gather usage statistics. They are a quarter of the start.
    Node.start_monitor = Node.start_api_server = lambda *_, **__: None


def _monitor_logs_here(node: Any) -> None:
    """Pass on what workers print from a thread, since another process would import Ray again."""
    logs: Any = importlib.import_module("ray._private.log_monitor")
    place = node.node_ip_address, node.get_logs_dir_path(), node.get_gcs_client()
    monitor = logs.LogMonitor(*place, logs.is_proc_alive, gcs_address=node.gcs_address)
    threading.Thread(target=monitor.run, daemon=True).start()


def _leave_out_dashboard_agent(node: Any) -> None:
    """Put an idle process in place of the dashboard's agent, which would import Ray to do nothing.

    The raylet needs such a process, and waits to be told its ports. -1 means that it has none.
    """
    raylet: Any = importlib.import_module("ray._raylet")
    services: Any = importlib.import_module("ray._private.services")
    for port in "METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN":
        name = getattr(raylet, f"{port}_PORT_NAME")
        raylet.persist_port(node.get_session_dir_path(), node.node_id, name, -1)
    usual_command = services._build_python_executable_command_memory_profileable

    def command(component: str, *arguments: Any, **named: Any) -> Any:
        if component == "dashboard_agent":  # Its input ends when the raylet does.
            return [sys.executable, "-I", "-S", "-c", "__import__('os').read(0,1)"]
        return usual_command(component, *arguments, **named)

    services._build_python_executable_command_memory_profileable = command


def _kill_descendants() -> None:
    import psutil

    for _ in range(10):  # Any of them may have been starting another.
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)
