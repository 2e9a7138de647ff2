"""Against MLflow's own client, and a real store in SQLite."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import as_json, flat_weights, metric_lines, run

import randori
from randori.tracking import mlflow_service
from randori.tracking.tracker import TrackedRun

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("mlflow")]

ODD = "<b>&'..'/../x"


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    """A folder with three runs, and the store to which they were logged."""
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder.as_posix()}/mlflow.db")
        small = "--set rollout=16 --set track_checkpoints=true --set track_metrics=return_mean,kl"
        as_json(f"train ppo cartpole --out a --iterations 2 {small} --set lr=0.01 --track mlflow")
        # The rest are in this process, to spare the time of starting more.
        config = {"rollout": 16, "lr": 0.001}
        for out, stored in (("b", True), ("c", False)):
            options = {"track": mlflow_service.tracker("randori"), "out": out, "seed": 1}
            options["metrics"] = lambda transition: {ODD: 1, ODD.replace("&", "%"): 2}
            chosen = config | {"track_checkpoints": stored}
            with randori.Trainer("ppo", "cartpole", chosen, **options) as trainer:
                trainer.fit(iterations=1)
        for lr in (0.002, 0.001):  # Away, and back.
            randori.Trainer.resume("c", {"lr": lr}, track=mlflow_service.tracker("randori")).close()
        tracker = mlflow_service.tracker("randori")
        with randori.Trainer.resume("a", {"lr": 0.02}, track=tracker) as trainer:
            trainer.fit(iterations=4)
    return folder


@pytest.fixture
def store(logged, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{logged.as_posix()}/mlflow.db")
    client = mlflow_service.mlflow.MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name("randori").experiment_id])
    assert len(runs) == 3
    return client, {each.info.run_name: each for each in runs}


def test_a_resumed_run_is_one_run_with_all_its_chosen_metrics(store, logged):
    client, runs = store
    history = client.get_metric_history(runs["a"].info.run_id, "kl")
    expected = [(line["steps"], line["kl"]) for line in metric_lines(logged / "a")]
    assert sorted((each.step, each.value) for each in history) == expected
    assert len(expected) == 4
    assert set(runs["a"].data.metrics) == {"return_mean", "kl"}
    assert (runs["a"].data.params["lr"], runs["a"].data.tags["now/lr"]) == ("0.01", "0.02")
    assert runs["c"].data.tags["now/lr"] == "0.001"
    assert {each.info.status for each in runs.values()} == {"FINISHED"}


def test_it_is_sent_nothing_but_the_config(store):
    tags = {name for each in store[1].values() for name in each.data.tags}
    assert tags == {"mlflow.runName", "randori.id", "randori.checkpoint", "now/lr"}


def test_neither_an_old_file_store_nor_a_deleted_experiment_stops_tracking(logged, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    shutil.copy(logged / "mlflow.db", "mlflow.db")  # Making one takes seconds.
    Path("mlruns/0").mkdir(parents=True)
    Path("mlruns/0/meta.yaml").write_text("name: Default\n")
    client = mlflow_service.mlflow.MlflowClient(f"sqlite:///{Path.cwd().as_posix()}/mlflow.db")
    deleted = client.get_experiment_by_name("randori").experiment_id
    client.delete_experiment(deleted)
    Path("agent").mkdir()
    Path("agent/manifest.json").write_text("{}")
    for steps in (1, 2):
        tracker = mlflow_service.tracker("randori")
        tracker.begin(TrackedRun("id", "name", Path(), {}))
        tracker.log({"kl": 0.5}, steps)
        tracker.store(Path("agent"), steps)
        tracker.end("finished")
    (found,) = mlflow_service.search("randori", "", 10)
    assert [each.step for each in client.get_metric_history(found.run, "kl")] == [1, 2]
    assert client.get_experiment(deleted).lifecycle_stage == "deleted"


def test_names_that_mlflow_refuses_are_changed_and_stay_apart(store):
    odd = {k: v for k, v in store[1]["b"].data.metrics.items() if "custom" in k and "mean" in k}
    assert sorted(odd.values()) == [1, 2]


def test_eval_picks_runs_by_id_or_filter_and_they_play_as_the_originals(store, logged):
    ids = {name: each.info.run_id for name, each in store[1].items()}
    originals = as_json(f"eval cartpole {logged / 'a'} {logged / 'b'} --episodes 5")

    def returns(found):
        return [each["returns"] for each in found["results"]]

    every = as_json("eval cartpole mlflow:randori --episodes 5")
    assert (returns(every), every["across_runs"]) == (returns(originals), originals["across_runs"])
    assert every["results"][0]["player"].startswith(f"mlflow:{ids['a']}@4-")
    for name in (f"mlflow:{ids['b']}", "\"mlflow:randori?params.lr = '0.001'\""):
        assert returns(as_json(f"eval cartpole {name} --episodes 5")) == returns(originals)[1:]
    Path("job.toml").write_text('players = ["mlflow:randori"]\nepisodes = 5\n[where]\nseed = 0')
    assert returns(as_json("eval cartpole job.toml")) == returns(originals)[:1]
    assert (
        flat_weights(randori.load(f"mlflow:{ids['a']}")) == flat_weights(randori.load(logged / "a"))
    ).all()
    as_json(f"train ppo cartpole --init mlflow:{ids['a']} --iterations 1 --out next")
    assert json.loads(Path("next/run.json").read_text())["init"] == every["results"][0]["player"]


def test_an_agent_is_downloaded_once_and_again_only_if_its_copy_is_damaged(store, monkeypatch):
    def downloads(line):
        done = run(f"eval cartpole {line} --episodes 1 --json")
        assert done.exit_code == 0, done.stderr
        return done.stderr.count("Downloading"), json.loads(done.stdout)["results"][0]["player"]

    assert downloads("mlflow:randori")[0] == 2
    count, pinned = downloads("mlflow:randori")
    assert count == 0
    next(Path(os.environ["RANDORI_CACHE"]).rglob("agent.safetensors")).write_bytes(b"torn")
    assert downloads("mlflow:randori")[0] == 1
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///nowhere.db")
    assert downloads(pinned) == (0, pinned)


def test_a_damaged_download_is_refused_and_never_cached(store, monkeypatch):
    def download(stored, into):
        whole(stored, into)
        next(into.rglob("agent.json")).write_text("{}")

    whole = mlflow_service.download
    monkeypatch.setattr(mlflow_service, "download", download)
    done = run("eval cartpole mlflow:randori random --episodes 1")
    assert (done.exit_code, done.stderr.count("has no complete agent")) == (1, 2)
    assert not list(Path(os.environ["RANDORI_CACHE"]).rglob("*.json"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("eval cartpole mlflow:", "Say which runs"),
        ("eval cartpole mlflow:other", "no experiment 'other'"),
        (f"eval cartpole mlflow:{'0' * 32}", "not found"),
        ("eval cartpole 'mlflow:randori?lr is small'", "MLflow says"),
        ("eval cartpole \"mlflow:randori?run_name = 'c'\"", "track_checkpoints"),
        ("train ppo cartpole --init mlflow:randori", "matches 2 runs"),
        ("report mlflow:randori", "Give the run's folder"),
    ],
)
def test_a_mistake_in_picking_runs_is_named(line, message, store):
    done = run(line)
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr


def test_runs_that_start_together_share_a_new_store_even_after_one_was_killed_making_it(trainer):
    Path("mlflow.db").write_text("half made")
    Path("mlflow.db.partial").touch()
    runs = [trainer(track="mlflow:poles", seed=seed) for seed in range(2)]
    for each in runs:
        with each:
            each.train()
    client = mlflow_service.mlflow.MlflowClient()
    found = client.search_runs([client.get_experiment_by_name("poles").experiment_id])
    assert [(each.info.status, each.data.metrics["steps"]) for each in found] == [
        ("FINISHED", 256)
    ] * 2
    assert [path.read_text() for path in Path().glob("*.damaged*")] == ["half made"]


def test_looking_for_runs_makes_no_store():
    done = run("eval cartpole mlflow:randori")
    assert (done.exit_code, "no MLflow store" in done.stderr) == (2, True)
    assert not Path("mlflow.db").exists()


def test_the_clients_telemetry_is_off_before_they_are_imported():
    code = """if True:
        import os, sys
        class Stop:
            def find_spec(self, name, *rest):
                if name in ("mlflow", "wandb"):
                    print(os.environ.get(sys.argv.pop(1)))
                    raise ImportError
        sys.meta_path.insert(0, Stop())
        for name in ("mlflow", "wandb"):
            try: __import__(f"randori.tracking.{name}_service")
            except ImportError: pass
    """
    names = ["MLFLOW_DISABLE_TELEMETRY", "WANDB_ERROR_REPORTING"]
    bare = {name: value for name, value in os.environ.items() if name not in names}
    printed = subprocess.check_output([sys.executable, "-c", code, *names], env=bare, text=True)
    assert printed.split() == ["true", "false"]
