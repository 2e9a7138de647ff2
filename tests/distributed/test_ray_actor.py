import pickle
import sys
from unittest import mock

import pytest

from randori.distributed import cluster
from randori.distributed.ray_actor import Heartbeat, is_compiling
from randori.distributed.worker import Worker, WorkerCommand


@pytest.mark.parametrize(
    ("module", "file", "expected"),
    [
        ("numba.core.compiler", r"C:\Python\Lib\numba\core\compiler.py", True),
        ("simulator", "/home/numba/core/simulator.py", False),
    ],
)
def test_a_compile_is_known_by_its_module_on_any_system(module, file, expected):
    names = {"__name__": module, "look": lambda: is_compiling(sys._getframe())}
    assert eval(compile("look()", file, "eval"), names) is expected


def test_waiting_for_an_update_weights_or_a_task_is_no_hang(monkeypatch):
    monkeypatch.setattr(Heartbeat, "_publish", lambda self: None)
    heartbeat = Heartbeat("key", 1)
    could_hang = {}

    def get(reference):
        could_hang[reference] = heartbeat._working
        return pickle.dumps(reference)

    monkeypatch.setattr(cluster, "import_ray", lambda: mock.Mock(get=get))
    monkeypatch.setattr(Worker, "_collect", lambda self, index: heartbeat._working)
    worker = Worker(mock.Mock(), None, heartbeat)
    command = WorkerCommand(1, "weights", 1, "update", None, {0: (1, "task")})
    with heartbeat.working():
        could_hang["sampling"] = worker.sample(0, command, None)
    assert could_hang == {"update": False, "weights": False, "task": False, "sampling": True}
