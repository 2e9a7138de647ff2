"""Logging is by W&B's own client, offline. Reading needs a server, so a stand-in takes the place
of its `Api`, serves what that client wrote, and is held to the client's own classes.
"""

import inspect
import json
import os
import shutil
import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import wandb
from helpers import as_json, metric_lines, run
from wandb.apis import public
from wandb.proto import wandb_internal_pb2
from wandb.sdk.artifacts.artifact_state import ArtifactState

from randori.tracking import wandb_service
from randori.tracking.tracker import TrackedRun

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("wandb")]

REAL_API = wandb.Api
SECRET = "opensesame"


def records(run_folder, kind):
    """From the client's log, which is in LevelDB's format after a header of 7 bytes."""
    (file,) = Path(run_folder).glob("wandb/offline-run-*/*.wandb")
    content, at, pending, found = file.read_bytes(), 7, b"", []
    while (at := at + (left if (left := -at % 32768) < 7 else 0)) < len(content):
        _, size, part = struct.unpack_from("<IHB", content, at)
        pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
        if part in (1, 4):  # A whole record, or the last part of one.
            found.append(wandb_internal_pb2.Record.FromString(pending))
            pending = b""
    return [getattr(each, kind) for each in found if each.HasField(kind)]


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wandb")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("HOME", str(folder / "home"))
        for name in [name for name in os.environ if name.startswith("XDG_")]:
            patch.delenv(name)
        patch.setenv("SIMULATOR_TOKEN", SECRET)
        for command in ("init -q", f"remote add origin https://{SECRET}@localhost/project.git"):
            subprocess.run(["git", *command.split()], check=True)
        small = "--set rollout=16 --set track_checkpoints=true --set track_metrics=return_mean,kl"
        as_json(f"train ppo cartpole --out a --iterations 3 {small} --track wandb:club/poles")
    return folder / "a"


class Artifact:
    def __init__(self, record, number, state="COMMITTED"):
        self.name, self.version, self.state = f"{record.name}:v{number}", f"v{number}", state
        self._record = record

    def download(self, root=None, *, skip_cache=None):
        Api.downloads.append(self.name)
        for entry in self._record.manifest.contents:
            Path(root, entry.path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(entry.local_path, Path(root, entry.path))


class Run:
    def __init__(self, record, config, artifacts):
        self.entity, self.project, self.id = record.entity, record.project, record.run_id
        self.config, self._artifacts = config, artifacts

    def logged_artifacts(self):
        return self._artifacts


class Api:
    """The real client's own methods read its paths."""

    settings, default_entity = {"entity": "club", "project": None}, "club"
    held, downloads = [], []

    def run(self, path):
        wanted = REAL_API._parse_path(self, path)
        for each in self.held:
            if (each.entity, each.project, each.id) == wanted:
                return each
        raise wandb.errors.CommError("Could not find run", public.runs.RunNotFoundError(path))

    def runs(self, path, filters):
        place = tuple(REAL_API._parse_project_path(self, path))
        if place != ("club", "poles"):
            raise ValueError(f"Could not find project {place[1]}")
        wanted = {name.removeprefix("config."): value for name, value in filters.items()}
        return [each for each in self.held if all(each.config[k] == v for k, v in wanted.items())]

    def artifact(self, name, type):
        entity, project, own = REAL_API._parse_artifact_path(self, name)
        artifacts = (a for r in self.runs(f"{entity}/{project}", {}) for a in r.logged_artifacts())
        return next(each for each in artifacts if (each.name, each._record.type) == (own, type))


@pytest.fixture
def server(logged, monkeypatch):
    """Its first run has two whole versions, and a third that is still on its way."""
    record, (stored,) = records(logged, "run")[0], records(logged, "artifact")
    config = values(item for each in records(logged, "config") for item in each.update)
    versions = [Artifact(stored, 9), Artifact(stored, 10), Artifact(stored, 11, "PENDING")]
    table = Artifact(SimpleNamespace(name="run-history", type="wandb-history"), 99)
    bare = SimpleNamespace(entity="club", project="poles", run_id="bare")
    held = [Run(record, config, [*versions, table]), Run(bare, config | {"seed": 5}, [table])]
    monkeypatch.setattr(wandb, "Api", Api)
    monkeypatch.setattr(Api, "held", held)
    monkeypatch.setattr(Api, "downloads", [])
    return f"club/poles/{record.run_id}"


def test_the_client_logs_the_chosen_metrics_against_steps_with_the_config(logged):
    history = [values(each.item) for each in records(logged, "history")]
    own = [{k: v for k, v in each.items() if not k.startswith("_")} for each in history]
    assert own == [
        {k: line[k] for k in ("return_mean", "kl", "steps")} for line in metric_lines(logged)
    ]
    assert [(each.glob_name, each.step_metric) for each in records(logged, "metric")] == [
        ("*", "steps")
    ]
    first = records(logged, "run")[0]
    assert (first.entity, first.project, first.display_name) == ("club", "poles", "a")
    assert first.run_id == json.loads((logged / "run.json").read_text())["id"]
    assert [each.exit_code for each in records(logged, "exit")] == [0]


def test_the_client_is_given_no_command_line_variable_or_git_remote(logged):
    (folder,) = logged.glob("wandb/offline-run-*")
    sent = b"".join(map(Path.read_bytes, [*folder.glob("*.wandb"), *folder.glob("files/*")]))
    assert b"return_mean" in sent
    assert [text for text in (SECRET, "--iterations", "import sys") if text.encode() in sent] == []


def test_offline_agents_wait_in_the_run_and_not_in_the_home_folder(logged):
    (stored,) = records(logged, "artifact")
    copies = [Path(entry.local_path) for entry in stored.manifest.contents]
    assert {each.is_file() and each.is_relative_to(logged / "wandb") for each in copies} == {True}
    assert list(filter(Path.is_file, (logged.parent / "home").rglob("*"))) == []


def test_a_deleted_run_goes_on_under_the_next_id_and_a_slow_server_is_waited_for(monkeypatch):
    tried = []

    def init(id, settings, **_):
        tried.append(id)
        if id != "run-3":  # As the client reports the server's refusal.
            refusal = f"HTTP 409: run {id} was previously created and deleted; try a new run id"
            raise wandb.errors.CommError(f"Timed out while retrying: {refusal}")
        if settings.init_timeout < 60:
            raise wandb.errors.CommError("Timed out")
        return mock.Mock(id=id)

    monkeypatch.setattr(wandb, "init", init)
    wandb_service.tracker("poles").begin(TrackedRun("run", "name", Path(), {}))
    assert tried == ["run", "run-2", "run-3", "run-3"]


def test_eval_picks_the_latest_whole_agent_by_id_or_filter_and_downloads_it_once(server, logged):
    (original,) = as_json(f"eval cartpole {logged} --episodes 5")["results"]
    for name in (server, "poles", "club/poles", 'club/poles?{"config.seed": 0}', f"{server}@v10"):
        (found,) = as_json(f"eval cartpole 'wandb:{name}' --episodes 5")["results"]
        assert found == original | {"player": f"wandb:{server}@v10"}
    assert len(Api.downloads) == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ('poles?{"config.seed": 5}', "no run with a checkpoint"),
        ("poles?seed=5", "must be a JSON object"),
        ("club/poles/bare?{}", "not for one run"),
        ("club/poles/gone", "Could not find run"),
        ("other", "Could not find project"),
    ],
)
def test_a_mistake_in_picking_runs_is_named(name, message, server):
    done = run(f"eval cartpole 'wandb:{name}'")
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr


def test_the_stand_in_takes_and_gives_what_the_clients_own_classes_do():
    for ours, real in ((Api, REAL_API), (Run, public.Run), (Artifact, wandb.Artifact)):
        for name, method in inspect.getmembers(ours, inspect.isfunction):
            own, theirs = (inspect.signature(m).parameters for m in (method, getattr(real, name)))
            if name != "__init__":
                ordered = [n for n, each in own.items() if each.kind != each.KEYWORD_ONLY]
                assert (ordered, set(own) <= set(theirs)) == (list(theirs)[: len(ordered)], True)
    assert all(
        isinstance(getattr(wandb.Artifact, n), property) for n in ("name", "version", "state")
    )
    assert all(
        isinstance(getattr(public.Run, name), property) for name in ("id", "entity", "config")
    )
    assert {"COMMITTED", "PENDING"} <= {each.value for each in ArtifactState}
    for source, line in [
        (public.Run.__init__, "self.project = project"),
        (public.RunArtifacts._convert, '{node.artifact_sequence.name}:v{node.version_index}"'),
        (wandb.Artifact._assign_attrs, 'f"v{'),
        (public.Runs, "Could not find project"),
        (public.Run, 'RunNotFoundError(f"Could not find run'),
    ]:
        assert line in inspect.getsource(source)
