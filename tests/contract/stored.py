"""Writes the runs and datasets of a format, which every later version must open."""

import contextlib
import getpass
import hashlib
import json
import re
import shutil
import socket
import tempfile
from pathlib import Path

import numpy as np
from contract import moments, served
from contract.cases import CASES

import randori

FOLDER = Path(__file__).with_name("formats")
EXPECTED = "expected.json"
ITERATIONS = 4
RECORDINGS = {  # The environment, the player and the episodes.
    "games.csv": ("tictactoe", "mcts:5", 3),
    "games.tsv": ("tictactoe", "mcts:5", 3),
    "games.jsonl": ("two-step", "random", 3),
    "game-v0": ("tictactoe", "mcts:5", 1),
    "swings-v0": ("pendulum", "random", 1),
}


def write(replace=False):
    """Store what the present format lacks, or with `replace` all of it. Returns its folder."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        with CASES["pg"].short.begin("probe"):
            number = json.loads(Path("probe/run.json").read_text("utf-8"))["format"]
        folder, expected = FOLDER / str(number), {"runs": {}, "data": {}}
        if folder.exists() and not replace:
            expected = json.loads((folder / EXPECTED).read_text("utf-8"))
        missing = [name for name in CASES if name not in expected["runs"]]
        if not missing and "served" in expected:
            raise FileExistsError(
                f"Format {number} is stored already. Give --replace only if no release wrote it."
            )
        Path("new/runs").mkdir(parents=True)
        Path("new/data").mkdir()
        with contextlib.chdir("new/runs"):
            expected["runs"] |= {name: _run(name) for name in missing}
        with contextlib.chdir("new/data"):
            expected["data"] = expected["data"] or _datasets()
        with contextlib.chdir("new"):
            expected["served"] = expected.get("served") or served.store("served")
        Path("new", EXPECTED).write_text(_compact(expected), "utf-8", newline="\n")
        _require_anonymous(Path("new"))
        if replace:
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree("new", folder, dirs_exist_ok=True)
    return folder


def frames_in(env, data, out):
    """Every frame that is read from `data`."""
    found = []

    def note(frame):
        fields = ("observation", "action", "mask", "reward", "weight", "seat")
        found.append({name: np.asarray(getattr(frame, name)).tolist() for name in fields})
        return frame

    randori.extract(env, data, {"transform": note}, out=out, strict=True)
    return found


def players_in(run):
    """The suffixes of the run's name that give each of its agents."""
    members = sorted(f"#{folder.name}" for folder in Path(run).glob("members/*"))
    return ["", *members, *["#main_exploiter", "#league_exploiter"] * bool(members)]


def _run(name):
    recipe = CASES[name].short
    with recipe.begin(name, {"checkpoint_seconds": 3600}) as trainer:
        trainer.fit(iterations=ITERATIONS)
    Path(name, "lock").unlink(missing_ok=True)
    Path(f"{name}.csv").unlink(missing_ok=True)
    _forget_where(Path(name))
    episodes = moments.episodes_of(recipe, count=2)
    agents = {suffix: randori.load(name + suffix) for suffix in players_in(name)}
    found = {key: moments.answers(moments.bare(agent), episodes) for key, agent in agents.items()}
    return {"episodes": episodes, "answers": found}


def _datasets():
    expected = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, (env, player, episodes) in RECORDINGS.items():
            cut = {"max_steps": 5} if env == "pendulum" else {}
            randori.record(env, player, episodes=episodes, out=name, **cut)
            expected[name] = {"env": env, "frames": frames_in(env, name, Path(scratch, name))}
    randori.extract("tictactoe", "games.csv", out="extracted")
    _forget_where(Path("extracted"))
    return expected | {"extracted": expected["games.csv"]}


def _forget_where(folder):
    """Make the paths of data relative, and renew the checksums of the files that held them."""
    here = json.dumps(str(Path.cwd() / "_"))[1:-2].encode()
    for file in folder.rglob("*.json"):
        before = file.read_bytes()
        file.write_bytes(after := before.replace(here, b""))
        if after != before and (manifest := file.with_name("manifest.json")).exists():
            old, new = (hashlib.sha256(each).hexdigest().encode() for each in (before, after))
            manifest.write_bytes(manifest.read_bytes().replace(old, new))


def _require_anonymous(folder):
    places = [Path.cwd(), Path.home(), Path(randori.__file__).parent, FOLDER]
    words = "|".join(map(re.escape, (socket.gethostname(), getpass.getuser())))
    for file in filter(Path.is_file, folder.rglob("*")):
        content = file.read_bytes()
        is_text = file.suffix in (".json", ".jsonl", ".csv", ".tsv")
        named = re.search(rf"\b({words})\b", f"{file} {content.decode() if is_text else ''}")
        if named or any(bytes(place) in content for place in places):
            raise ValueError(f"{file} tells of this machine.")


def _compact(tree):
    """JSON with a line for each moment, answer and frame."""

    def lines(node, depth):
        inside = "\n" + " " * depth
        if isinstance(node, dict) and not node.keys() & {"observation", "action"}:
            parts = (f"{json.dumps(key)}: {lines(part, depth + 1)}" for key, part in node.items())
            return "{" + inside + f",{inside}".join(parts) + "}"
        if isinstance(node, list):
            return "[" + inside + f",{inside}".join(lines(part, depth + 1) for part in node) + "]"
        return json.dumps(node)

    return lines(tree, 1) + "\n"
