import os
import signal
from pathlib import Path

import pytest
from fake_failing_env import eventually, is_alive

from randori.base.child_process import ChildProcess

CHILD = """
import os, subprocess, sys, time
print("printed on import")

def echo(parent, prefix):
    while (message := parent.receive()) is not None:
        print("printed in a call")
        parent.send([prefix, message, sys.stdin.read(), os.getsid(0)])

def hang(parent):
    parent.send(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"]).pid)
    time.sleep(99)
"""


@pytest.fixture
def start(monkeypatch):
    Path("fake_child.py").write_text(CHILD)
    monkeypatch.syspath_prepend(Path.cwd())

    def start(name, *args):
        def main(): ...

        main.__module__, main.__name__ = "fake_child", name
        return ChildProcess(main, *args)

    return start


def test_a_childs_own_input_and_output_do_not_disturb_its_messages(start):
    child = start("echo", "é")
    child.send({"a": [1, "\n"]})
    *reply, session = child.receive()
    assert reply == ["é", {"a": [1, "\n"]}, ""]
    assert session != os.getsid(0)
    assert child.close() == 0


def test_a_dead_child_shows_as_the_end_of_its_messages(start):
    child = start("echo", "")
    child.kill()
    child.send("unheard")
    with pytest.raises(EOFError):
        child.receive()
    assert child.close() == -signal.SIGKILL


def test_a_hung_child_and_its_own_children_are_killed_after_the_grace(start):
    child = start("hang")
    grandchild = child.receive()
    assert child.close_within(0) == -signal.SIGKILL
    eventually(lambda: not is_alive(grandchild))
