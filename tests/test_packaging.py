"""What is built, away from the checkout. The benchmark `installs` tries whole installs."""

import email
import json
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = pytest.mark.xdist_group("packaging")

ROOT = Path(__file__).parents[1]
OF_EXTRAS = "av fastapi minari mlflow onnx pettingzoo pygame pyspiel ray uvicorn wandb"

# A Python with none of the extras, nothing that Windows lacks, and no encoding taken for granted.
BARE = f"""
import os, signal, sys, warnings
import numba, psutil, torch  # These choose their own calls by the system's name.

warnings.filterwarnings("error", category=EncodingWarning, module="randori")
sys.modules |= dict.fromkeys({OF_EXTRAS.split()} + ["fcntl", "resource", "termios", "pwd"])
for name in ("fork", "getuid", "killpg", "sched_getaffinity", "setsid"):
    vars(os).pop(name, None)
del signal.SIGHUP, signal.SIGKILL, signal.pthread_kill

from randori.cli import main
assert main.__file__.startswith(os.environ["PYTHONPATH"])
for line in sys.argv[1:]:
    sys.argv[1:] = line.split()
    try:
        main.main()
    except SystemExit as ending:
        assert not ending.code, line
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The source archive, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(command, check=True, capture_output=True)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


@pytest.mark.slow
def test_both_archives_hold_all_the_source_and_its_data(built):
    source = ROOT / "src"
    files = (p for p in source.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
    wanted = {path.relative_to(source).as_posix() for path in files}
    assert {"randori/reporting/templates/report.css"} < wanted
    with tarfile.open(built[0]) as archive, zipfile.ZipFile(built[1]) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == wanted
        assert {name.partition("/src/")[2] for name in archive.getnames()} == wanted | {""}


@pytest.mark.slow
def test_the_base_leaves_out_every_extra_and_all_has_them(built):
    with zipfile.ZipFile(built[1]) as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
        about = email.message_from_bytes(wheel.read(name))

    def needs(extra):
        listed = map(Requirement, about.get_all("Requires-Dist"))
        chosen = (r for r in listed if not r.marker or r.marker.evaluate({"extra": extra}))
        return {(each.name, *each.extras, str(each.specifier)) for each in chosen}

    extras = set(about.get_all("Provides-Extra")) - {"all", "dev", "benchmarks"}
    assert needs("all") == set().union(*map(needs, extras))
    assert "ray" in {name for name, *_ in needs("all")}
    assert not [name for name, *_ in needs("") if name.startswith(tuple(OF_EXTRAS.split()))]


@pytest.mark.slow
def test_the_wheel_trains_and_reports_on_a_bare_python_where_it_cannot_write(built):
    site, home = Path("site").absolute(), Path("home").absolute()
    with zipfile.ZipFile(built[1]) as wheel:
        wheel.extractall(site)
    for package in list(site.rglob("__init__.py")):
        package.with_name("__pycache__").touch()  # Unlike permissions, this stops root too.
    before = set(site.rglob("*"))
    variables = {name: v for name, v in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    variables |= dict.fromkeys(("HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"), str(home))
    variables |= {"PYTHONPATH": str(site), "PYTHONIOENCODING": "cp1252"}
    lines = [
        "train ppo cartpole --iterations 2 --set fused=false --out a",
        "list qmix",
        "resume a --iterations 3",
        "report a --episodes 2",
        "eval cartpole a --episodes 2 --out results.json",
    ]
    command = [sys.executable, "-X", "warn_default_encoding", "-c", BARE, *lines]
    done = subprocess.run(command, env=variables, capture_output=True, encoding="cp1252")
    assert done.returncode == 0, done.stderr
    assert (
        json.loads(Path("a/run.json").read_text())["settings"]["gamma"] == 0.996
    )  # For 500 steps.
    assert json.loads(Path("results.json").read_text())["results"][0]["return_mean"] > 8
    assert "data:image/webp" in Path("report.html").read_text("utf-8")
    assert (set(site.rglob("*")), any(home.rglob("*.nbc"))) == (before, True)
