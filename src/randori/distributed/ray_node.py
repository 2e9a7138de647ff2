"""The changes to how a private Ray's node starts.

They use Ray's private interfaces, as do `cluster` and `Heartbeat`. That is why the supported range
of Ray versions is narrow.
"""

import importlib
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from randori.distributed import worker_scripts

_REGISTER_SECONDS = 30


def patch_startup(on_death: Callable[[str], None]) -> None:
    """Have the node that this process starts use our workers' script, and start sooner.

    If its raylet ends, another thread calls `on_death` with the last lines of the raylet's log.
    """
    from ray._private.node import Node

    start = Node.start_ray_processes

    def start_and_wait(node: Any) -> None:
        node._ray_params.worker_path = str(
            Path(os.environ["RAY_TMPDIR"], worker_scripts.WORKER_FILE)
        )
        _leave_out_dashboard_agent(node)
        start(node)
        threading.Thread(target=_watch_raylet, args=[node, on_death], daemon=True).start()
        deadline = time.monotonic() + _REGISTER_SECONDS
        while not node.get_gcs_client().get_all_node_info() and time.monotonic() < deadline:
            time.sleep(0.02)  # Ray itself looks once a second.

    Node.start_ray_processes = start_and_wait
    Node.start_log_monitor = _monitor_logs_here
    # One machine has no use for the autoscaler, and with no dashboard the other daemon would only
    # gather usage statistics. They are a quarter of the start.
    Node.start_monitor = Node.start_api_server = lambda *_, **__: None


def _watch_raylet(node: Any, on_death: Callable[[str], None]) -> None:
    node.all_processes["raylet"][0].process.wait()
    log = Path(node.get_logs_dir_path(), "raylet.err")
    on_death(log.read_text("utf-8", "replace")[-1000:].strip() if log.exists() else "")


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
        if component == "dashboard_agent":
            # Its input ends when the raylet does. The raylet would strip any quotes from the code.
            return [sys.executable, "-I", "-S", "-c", "open(0).read()"]
        return usual_command(component, *arguments, **named)

    services._build_python_executable_command_memory_profileable = command
