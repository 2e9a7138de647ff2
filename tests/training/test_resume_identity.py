"""What a resume takes for the same task, and what a run never stores."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import randori
from randori.training import code_digest

SIMULATOR = '''
import gymnasium, numpy as np
from tariff import price

STEPS = 1
unrelated = 1


class Sim(gymnasium.Env):
    """One step."""
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        unrelated = STEPS
        return np.zeros(1, np.float32), price() * action * unrelated, True, False, {}
'''


def write(folder, source=SIMULATOR, price=1):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "sim.py").write_text(source)
    Path(folder, "tariff.py").write_text(f"def price(): return {price}\ndef other(): pass\n")
    return f"{folder}/sim.py:Sim"


def test_only_the_code_that_the_environment_depends_on_counts():
    original = code_digest.of(write("a"))
    harmless = [("One step.", "Renamed."), ("unrelated = 1", "unrelated = 2  # A comment.")]
    for old, new in harmless:
        assert code_digest.of(write("b", SIMULATOR.replace(old, new))) == original
    assert code_digest.of(write("b", SIMULATOR.replace("STEPS = 1", "STEPS = 2"))) != original
    assert code_digest.of(write("b", price=2)) != original
    assert code_digest.of("CartPole-v1") is None


def test_a_table_that_is_filled_by_its_methods_counts_and_a_call_to_a_library_does_not():
    def digest(ending):
        return code_digest.of(write("a", SIMULATOR.replace("STEPS = 1", "STEPS = []") + ending))

    filled = "for row in range({}):\n    STEPS.append(row)\n"
    assert digest(filled.format(3)) != digest(filled.format(4))
    assert digest("gymnasium.make('CartPole-v1').reset()") == digest("")


def test_a_class_has_the_digest_of_its_name():
    assert code_digest.of(Licensed) == code_digest.of(f"{__file__}:Licensed") is not None


def test_what_an_id_is_registered_with_counts(monkeypatch):
    def digest(**options):
        spec = gymnasium.envs.registration.EnvSpec("Own-v0", Licensed, **options)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return code_digest.of(spec.id)

    assert len({digest(), digest(max_episode_steps=9), digest(kwargs={"database": "a"})}) == 3
    assert digest(kwargs={"api_key": "old"}) == digest(kwargs={"api_key": "new"})


@pytest.mark.parametrize(("steps", "is_new"), [(1, False), (-1, True)])
def test_a_class_of_the_same_name_has_moved_only_if_it_is_the_same_code(
    trainer, caplog, steps, is_new
):
    first = trainer(write("a"))
    first.fit(iterations=1)
    first.close()
    other = write("b", SIMULATOR.replace("STEPS = 1", f"STEPS = {steps}"))
    with randori.Trainer.resume(first.run, env=other) as resumed:
        assert (resumed.result["return_mean"] is None) == is_new
    assert ("this is a new task" in caplog.text) == is_new


KEY, PASSWORD = "k3y-0f-the-simulator", "pa55w0rd-of-ann"


class Licensed(gymnasium.Wrapper):
    def __init__(self, api_key, database=None):
        super().__init__(gymnasium.make("CartPole-v1"))
        if api_key != KEY:
            raise randori.UsageError(f"The key {api_key} is wrong.")


class Tracker:
    def __init__(self):
        self.seen = []

    def begin(self, run):
        self.seen.append(run.config)

    def log(self, metrics, steps):
        pass

    def store(self, folder, iteration):
        self.seen.append(stored_in(folder))


def stored_in(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return b"".join(path.read_bytes() for path in files).decode("latin-1")


def test_no_secret_is_stored_or_sent_and_a_resume_asks_for_it(trainer):
    database, tracker = f"postgres://ann:{PASSWORD}@host/db", Tracker()
    stages = [{"until_steps": 1}, {"env_args": {"database": database + "2"}}]
    config = {"envs": 2, "stages": stages, "track_checkpoints": True}
    config |= {"eval_steps": 1, "eval_episodes": 1, "eval_env_args": {"api_key": KEY}}
    given = {"api_key": KEY, "database": database}
    first = trainer(Licensed, config, env_args=given, track=tracker)
    first.fit(iterations=2)
    first.close()
    with pytest.raises(randori.UsageError, match="`api_key` holds a secret"):
        randori.Trainer.resume(first.run)
    with randori.Trainer.resume(first.run, config, env_args=given | stages[1]["env_args"]) as again:
        again.fit(iterations=3)
    everything = stored_in(first.run) + repr(tracker.seen)
    assert "postgres://ann:<secret>@host/db" in everything
    assert KEY not in everything
    assert PASSWORD not in everything


def test_a_variable_is_read_again_on_each_resume(trainer, monkeypatch):
    monkeypatch.setenv("SIM_KEY", KEY)
    first = trainer(Licensed, {"envs": 2}, env_args={"api_key": "env:SIM_KEY"})
    before = first.fit(iterations=3)
    first.close()
    with randori.Trainer.resume(first.run) as resumed:
        assert resumed.result["return_mean"] == before["return_mean"]
    assert KEY not in stored_in(first.run)
    monkeypatch.setenv("SIM_KEY", "an-0ld-key-that-expired")
    with pytest.raises(randori.UsageError, match="The key <secret> is wrong"):
        randori.Trainer.resume(first.run)


def test_a_run_that_stored_its_secret_resumes_with_it_as_the_same_task(trainer, caplog):
    first = trainer(Licensed, {"envs": 2}, env_args={"api_key": KEY})
    before = first.fit(iterations=3)
    first.close()
    record = json.loads((first.run / "run.json").read_text())
    del record["code"]
    (first.run / "run.json").write_text(json.dumps(record | {"env_args": {"api_key": KEY}}))
    caplog.clear()
    with randori.Trainer.resume(first.run) as resumed:
        assert np.isclose(resumed.result["return_mean"], before["return_mean"])
    assert "Give it again to resume" in caplog.text
    assert KEY not in stored_in(first.run)
