"""The arguments with which a run is measured, and what is shown of them."""

import dataclasses
import re
import shlex
from pathlib import Path

import gymnasium
import pytest
from helpers import as_json, run

import randori
from randori import UsageError

SECRET = "hunter2-s3cr3t-99"
FILE = shlex.quote(__file__)


@dataclasses.dataclass
class Config:
    days: int


class Paid(gymnasium.Env):
    """Its one step pays `pay`."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, pay=0, config=None, api_key=None, login=None):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.pay, True, False, {}


class PaidGame(randori.Game):
    """Its one move pays the first seat `pay`."""

    actions, perfect_information = 2, True

    def __init__(self, pay=0):
        self.pay = pay

    def reset(self):
        return [0]

    def legal_actions(self):
        return [0, 1]

    def to_move(self):
        return 0

    def step(self, action):
        return [0], [self.pay * action, -self.pay * action], True


@pytest.fixture
def trained(trainer):
    def train(out, env_args, env=Paid, config=None, iterations=1, seed=0):
        settings = {"envs": 1, "checkpoint_seconds": 0, "tensorboard": False} | (config or {})
        with trainer(env, settings, out=out, env_args=env_args, seed=seed) as training:
            training.fit(iterations=iterations)

    return train


def returns_of(line):
    found = as_json(f"eval {FILE}:Paid {line} --episodes 2")["results"]
    return [each["return_mean"] for each in found]


def test_all_the_players_meet_the_arguments_on_which_the_runs_agree(trained, trainer):
    trained("a", {"pay": 3})
    assert returns_of("a a#best a#all greedy:a random") == [3] * 5
    assert returns_of("a --env-arg pay=4") == [4]
    assert "Environment arguments: pay=3" in run(f"eval {FILE}:Paid a").stdout
    for player in ("a", randori.load("a")):
        found = randori.evaluate(Paid, player, episodes=2)
        assert (found.return_mean, found.env_args) == (3, {"pay": 3})
    assert randori.evaluate(Paid, trainer(Paid, env_args={"pay": 6}).agent).return_mean == 6
    assert randori.record(Paid, "a", episodes=2, out="a.csv").return_mean == 3


def test_runs_or_stages_that_disagree_on_an_argument_are_refused(trained):
    trained("a", {"pay": 3})
    trained("b", {})
    done = run(f"eval {FILE}:Paid a b")
    assert (done.exit_code, done.stdout) == (2, "")
    assert "`pay`: 3 (a), its default (b). Which" in done.stderr
    assert returns_of("a b --env-arg pay=5") == [5, 5]
    stages = [{"env_args": {"pay": 1}, "until_steps": 20}, {"env_args": {"pay": 2}}]
    trained("staged", {}, config={"stages": stages}, iterations=3)
    assert (returns_of("staged"), returns_of("staged/checkpoints/00000001")) == ([2], [1])
    assert run(f"eval {FILE}:Paid staged#all").exit_code == 2


def test_the_commands_for_games_take_a_runs_arguments_too(trained):
    trained("a", {"pay": 8}, PaidGame)
    trained("b", {"pay": 2}, PaidGame)
    chance = randori.load("a").probabilities([0], mask=[True, True])[1]
    assert randori.exploit(PaidGame, "a").gains[0] == pytest.approx(8 * (1 - chance), rel=1e-4)
    assert randori.arena(PaidGame, ["a", lambda: 1], greedy=False).pairs[0].return_mean < -1
    Path("lines.txt").write_text("-")
    assert "Playing with pay=8" in run(f"analyse {FILE}:PaidGame a --positions lines.txt").stderr
    assert "Playing with pay=8" in run(f"play {FILE}:PaidGame a --seat 1").stderr
    with pytest.raises(UsageError, match="Which should they all play with"):
        randori.arena(PaidGame, ["a", "b"])
    with pytest.raises(UsageError, match="Which should they all play with"):
        randori.evaluate(PaidGame, "a", opponent="b")


def test_a_report_tells_objects_apart(trained):
    for seed, days in enumerate([7, 30]):
        trained(f"runs/{seed}", {"config": Config(days)}, seed=seed)
    page = randori.report("runs", episodes=0).read_text()
    assert all(re.search(rf"days\W+(#34;\W+)?{days}", page) for days in (7, 30))
    assert not any(text in page for text in ("$literal", "$class", "only in their seeds"))


def test_no_secret_is_in_results_reports_or_datasets(trained, monkeypatch):
    monkeypatch.setenv("LOGIN", f"other-{SECRET}")
    spec = gymnasium.envs.registration.EnvSpec("Paid-v0", f"{__name__}:Paid")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    trained("a", {"api_key": SECRET, "login": "env:LOGIN"}, spec.id)
    assert "holds a secret" in run("eval Paid-v0 a").stderr
    for line in (
        "eval Paid-v0 a --out results.csv",
        "eval Paid-v0 a --json --out results.json",
        "record Paid-v0 a --episodes 2 --out dataset",
        "report a --env Paid-v0",
    ):
        done = run(f"{line} --env-arg api_key={SECRET} --trust-code")
        assert (done.exit_code, SECRET in done.output) == (0, False)
    assert "Paid-v0" in Path("dataset/data/metadata.json").read_text()
    assert not [p for p in Path().rglob("*") if p.is_file() and SECRET.encode() in p.read_bytes()]


def test_a_run_reads_environment_variables_only_if_it_is_trusted(trained, monkeypatch):
    monkeypatch.setenv("LOGIN", SECRET)
    spec = gymnasium.envs.registration.EnvSpec("Paid-v0", f"{__name__}:Paid")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    trained("a", {"login": "env:LOGIN"}, spec.id)
    monkeypatch.delenv("LOGIN")  # So that any attempt to read it gives another error.
    with pytest.raises(UsageError, match="would read your environment variables"):
        randori.evaluate(spec.id, "a")
    assert "would read your environment" in randori.report("a").read_text("utf-8")
    monkeypatch.setenv("LOGIN", SECRET)
    for allowed in ({"trust_code": True}, {"env_args": {"login": "env:LOGIN"}}):
        assert randori.evaluate(spec.id, "a", episodes=2, **allowed).episodes == 2
    with randori.Trainer.resume("a") as trainer:
        assert randori.evaluate(spec.id, trainer.agent, episodes=2).episodes == 2
