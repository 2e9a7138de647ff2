import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SENDER = """
import pickle, sys
import randori
from randori.base import user_code
from randori.base.code_bundle import CodeBundle
from game.rules import Rules

class InScript:
    value = 1

def unnamed():
    class Inner:
        value = 2
    return Inner

user_code.find("beside/os.py:Loose")
references = [user_code.hold(each) for each in (InScript, unnamed(), Rules)]
references.append(user_code.absolute("beside/os.py:Loose"))
sys.stdout.buffer.write(pickle.dumps(CodeBundle.pack((references, Rules()), ["data"])))
"""
RECEIVER = """
import pickle, sys
from pathlib import Path
from randori.base import user_code

references, rules = pickle.load(sys.stdin.buffer).open(Path.cwd())
print(*(user_code.find_nearby(each).value for each in references), rules.later(), end=" ")
print(Path("data/deep/n.txt").read_text())
"""
FILES = {
    "send.py": SENDER,
    "game/__init__.py": "",
    "game/rules.py": "class Rules:\n value = 3\n def later(self): from .extra import N; return N",
    "game/extra/__init__.py": "N = 5",
    "beside/os.py": "class Loose: value = 4",
    "data/deep/n.txt": "6",
    "secret.txt": "",
}


@pytest.mark.slow
def test_code_arrives_as_it_was_sent_whether_the_files_are_there_edited_or_gone():
    for name, text in FILES.items():
        Path("sender", name).parent.mkdir(parents=True, exist_ok=True)
        Path("sender", name).write_text(text)
    bundle = subprocess.check_output([sys.executable, "send.py"], cwd="sender")
    assert not any("secret" in path for path in pickle.loads(bundle).files)

    def received():
        return subprocess.check_output([sys.executable, "-c", RECEIVER], input=bundle).strip()

    assert received() == b"1 2 3 4 5 6"
    Path("sender/game/extra/__init__.py").write_text("N = 50")
    assert received() == b"1 2 3 4 5 6"
    Path("sender/data/deep/n.txt").write_text("60")
    assert received() == b"1 2 3 4 5 6"
    shutil.rmtree("sender")
    Path("sender").mkdir()  # A node may well have a folder of the same name.
    assert received() == b"1 2 3 4 5 6"
