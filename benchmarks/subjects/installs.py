"""Installs Randori as a user would, with no pins, and uses it from a read-only folder.

The git URL is of the last commit. On Linux each install takes about 7 GB, for PyTorch's CUDA build.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.common import ROOT
from harness.tables import Figures, table

# Root ignores permissions, unless it gives that up.
AS_A_USER = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
EXTRAS = (
    "train ppo CartPole-v1 --iterations 2 --workers 1 --track mlflow --track wandb --out b",
    "export b b.onnx",
    "eval CartPole-v1 b --episodes 1 --video b.mp4",
    "record cartpole b --episodes 2 --out minari",
    "check pettingzoo:classic/tictactoe-v3",
    "exploit openspiel:kuhn_poker random",
)


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode or "The tracker" in done.stderr:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def use(venv, more):
    """Train, evaluate and report, run `more` commands, and return the evaluation's mean."""
    call("chmod", "-R", "a-w", venv)
    try:
        assert subprocess.run([*AS_A_USER, "touch", venv / "x"], capture_output=True).returncode
        with tempfile.TemporaryDirectory() as home:
            variables = {"PATH": os.defpath, "HOME": home, "WANDB_MODE": "offline"}

            def randori(line):
                command = *AS_A_USER, venv / "bin/randori", *line.split()
                return call(*command, cwd=home, env=variables)

            for line in ("train ppo CartPole-v1 --steps 1e5 --out a", "report a", *more):
                randori(line)
            return json.loads(randori("eval CartPole-v1 a --json"))["results"][0]["return_mean"]
    finally:
        call("chmod", "-R", "u+w", venv)


def trials(_, python):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
    (wheel,), venv = Path.cwd().glob("*.whl"), Path("venv").resolve()
    call(python, "-m", "venv", venv)
    pip = venv / "bin/python", "-m", "pip"
    version, rows = call(python, "--version").split()[1], []
    from_git = f"randori[all] @ git+file://localhost{ROOT}"  # An old pip needs the host.
    for name, wanted, more in (("The wheel", wheel, ()), ("A git URL, `[all]`", from_git, EXTRAS)):
        call(*pip, "uninstall", "--yes", "randori")
        call(*pip, "install", wanted)
        has = {p["name"]: p["version"] for p in json.loads(call(*pip, "list", "--format=json"))}
        rows.append([version, name, has["torch"], has.get("ray", "none"), f"{use(venv, more):.0f}"])
    return rows


@table("installs", 15)
def installs(measurements):
    pythons = measurements.options.python or [sys.executable]
    rows = [row for each in pythons for row in measurements.measure((trials, each))]
    return Figures(["Python", "From", "PyTorch", "Ray", "Return on CartPole-v1"], rows)
