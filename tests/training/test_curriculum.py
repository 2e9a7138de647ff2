import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from fake_envs import Counter, Match
from fake_user_code import Dial, Recall
from helpers import assert_same_run, checkpoints, flat_weights, metric_lines

import randori
from randori import Trainer, UsageError
from randori.registry.configs import read_config

STAGES = """
rollout = 16
epochs = 4
hidden = [16]
window = 20
lr = 0.01

[[stages]]
env_args = { length = 2 }
until_return = 0.85

[[stages]]
env_args.length = 4
lr = 0.005
until_steps = 3072

[[stages]]
env_args = { length = 7 }
envs = 8
"""


def staged(out, **limits):
    Path("stages.toml").write_text(STAGES)
    with Trainer("ppo", "corridor", "stages.toml", out=out) as trainer:
        return trainer.fit(**limits)


def test_stages_move_on_at_their_thresholds_and_only_the_last_can_meet_stop_return():
    last = staged("a", steps=20_000, stop_return=0.3)
    lines = metric_lines("a")
    first, second, third = ([line for line in lines if line["stage"] == n] for n in (1, 2, 3))
    assert lines == first + second + third
    assert first[-1]["return_mean"] >= 0.85 > max(line["return_mean"] for line in first[:-1])
    assert first[-1]["changes"] == {"lr": 0.005, "env_args": {"length": 4}}
    assert second[-1]["steps"] == 3072
    assert third[0]["steps"] == 3072 + 8 * 16
    assert [{line["lr"] for line in part} for part in (first, second + third)] == [{0.01}, {0.005}]
    assert [min(line["length_min"] for line in part) for part in (first, second, third)] == [
        2,
        4,
        7,
    ]
    assert last["steps"] < 20_000
    assert last["stages_left"] == 0


def test_a_stage_that_is_added_on_resume_is_trained_though_the_last_met_its_return():
    with Trainer("ppo", "corridor", {"stages": [{"lr": 0.01}], "window": 1}, out="a") as trainer:
        last = trainer.fit(stop_return=-1e9)
    stages = [{"lr": 0.01, "until_steps": last["steps"] + 1}, {"lr": 0.005}]
    with Trainer.resume("a", {"stages": stages}) as trainer:
        assert trainer.fit()["stage"] == 2


@pytest.mark.parametrize("league", [False, True])
def test_a_stages_opponent_is_found_from_another_folder(trainer, monkeypatch, league):
    with trainer("tictactoe", out="rival") as rival:
        rival.save()
    stages = [{"until_steps": 10**6}, {"eval_opponent": "rival"}]
    with trainer("tictactoe", {"stages": stages}, out="deep/a", league=league) as first:
        first.save()
    monkeypatch.chdir("deep")
    with Trainer.resume("a") as resumed:
        assert Path(resumed.config["stages"][1]["eval_opponent"]).is_absolute()


def test_a_stage_cannot_turn_tensorboard_off(trainer):
    with pytest.raises(UsageError, match="`tensorboard` is for the whole run"):
        trainer(config={"stages": [{"until_steps": 64}, {"tensorboard": False}]})


@pytest.mark.slow
def test_stages_survive_a_resume_after_every_iteration():
    staged("unbroken", iterations=15)
    staged("split", iterations=1)
    for iterations in range(2, 16):
        with Trainer.resume("split") as trainer:
            trainer.fit(iterations=iterations)
    assert metric_lines("split")[-1]["stage"] == 3
    assert_same_run("unbroken", "split")


def test_a_crash_goes_back_to_the_stage_of_its_checkpoint():
    staged("unbroken", iterations=1)
    with Trainer.resume("unbroken") as trainer:
        while trainer.train()["iteration"] < 15:
            pass
        shutil.copytree("unbroken", "crashed")
    for later in sorted(Path("crashed/checkpoints").iterdir())[1:]:  # Each stage's last agent.
        shutil.rmtree(later)
    assert checkpoints("crashed") == [1]
    with Trainer.resume("crashed") as trainer:
        assert trainer.config["lr"] == 0.01
        trainer.fit(iterations=15)
    assert_same_run("unbroken", "crashed")


def test_what_a_resume_sets_wins_over_the_present_stage_and_lasts():
    staged("a", steps=2816)
    Trainer.resume("a", {"lr": 0.002}, env_args={"length": 5}).close()
    with Trainer.resume("a") as trainer:
        result = trainer.train()
        assert (result["stage"], result["lr"], result["length_min"]) == (2, 0.002, 5)
        assert trainer.train()["length_min"] == 7


def test_the_best_checkpoint_is_never_one_from_an_easier_stage(trainer):
    stages = [{"until_steps": 512, "env_args": {"scale": 100}}, {"env_args": {"scale": 1}}]
    training = trainer(Match, {"stages": stages, "checkpoint_seconds": 0})
    training.fit(iterations=4)
    assert int(training._loop.run.checkpoint_manager.best_first()[0].name) > 2


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([{}, {}], "Stage 1: The stage would never end"),
        ([{"until_steps": 5}], "Stage 1: The last stage"),
        ([{"steps": 5}, {}], "Write `until_steps`"),
        ([{"until_return": "high"}, {}], "must be a number"),
        ([{"until_steps": 5}, {"until_steps": 5}, {}], "Stage 2: .*above 5"),
        ([{"until_steps": 5}, {"gama": 0.5}], "Stage 2: .*Did you mean 'gamma'"),
        ([{"until_steps": 5}, {"hidden": [3]}], "Stage 2: `hidden` is fixed when"),
        ([{"until_steps": 5}, {"env_args": {"row": 1}}], "Stage 2: .*Did you mean 'rows'"),
        (
            [{"until_steps": 5}, {"env_args": {"rows": 1}}],
            "Stage 2: .*change the environment's spaces",
        ),
        ([{"env_args": 3}], "table of `env_args`"),
        ([3], "`stages` cannot be"),
    ],
)
def test_a_mistake_in_any_stage_is_refused_at_the_start(trainer, stages, message):
    with pytest.raises(UsageError, match=message):
        trainer("traffic", {"stages": stages})
    assert not Path("run-0").exists()


def phases(control):
    control.notes["calls"] = control.result["calls"] = control.notes.get("calls", 0) + np.int64(1)
    if control.result["iteration"] == 2:
        control.set(lr=control.config["lr"] / 2, rollout=8)
        control.set_env(length=control.env_args["length"] + 1)
    if control.result["iteration"] == 5:
        control.stop()


def test_a_callback_changes_settings_and_the_environment_adds_fields_and_stops(trainer):
    options = {"callback": phases, "env_args": {"length": 1}}
    assert trainer("corridor", {"lr": 0.01}, **options).fit(iterations=9)["stopped"]
    lines = metric_lines("run-0")
    assert [line["calls"] for line in lines] == [1, 2, 3, 4, 5]
    assert [line["lr"] for line in lines] == [0.01, 0.01, 0.005, 0.005, 0.005]
    assert [line["length_min"] for line in lines] == [1, 1, 2, 2, 2]
    assert [line["steps"] for line in lines] == [256, 512, 640, 768, 896]

    with trainer("corridor", {"lr": 0.01}, **options) as half:
        half.fit(iterations=3)
    with Trainer.resume("run-1") as rest:
        rest.fit(iterations=9)
        assert_same_run("run-0", "run-1")
        assert rest.fit()["calls"] == 9


def test_a_change_of_settings_keeps_the_optimiser_and_the_episodes(trainer):
    def nudge(control):
        control.set(keep_checkpoints=2 + control.result["iteration"])

    both = [trainer("CartPole-v1"), trainer("CartPole-v1", callback=nudge)]
    for each in both:
        each.fit(iterations=3)
    np.testing.assert_array_equal(*(flat_weights(each.agent) for each in both))


@pytest.mark.parametrize("env", [Dial, Dial()])
def test_set_parameters_changes_episodes_in_progress_and_holds_after_a_resume(trainer, env):
    config = {"envs": 1, "rollout": 6}
    with trainer(env, config, callback=lambda control: control.set_env(pay=100)) as training:
        assert training.fit(iterations=2)["return_mean"] == 6 + 400
    with Trainer.resume("run-0", env=Dial, callback=lambda control: None) as training:
        assert training.fit(iterations=4)["return_max"] == 1000


@pytest.mark.parametrize(
    ("callback", "error", "message"),
    [
        (lambda control: 1 / 0, ZeroDivisionError, "division"),
        (lambda control: control.set(lr=-1), UsageError, "`lr` cannot be"),
        (lambda control: control.set(memory="gru"), UsageError, "is fixed when"),
        (lambda control: control.set_env(lenght=3), UsageError, "Did you mean 'length'"),
        (lambda control: control.result.update(steps=0), UsageError, "not change 'steps'"),
        (lambda control: control.result.update(thing=object()), UsageError, "plain data"),
        (lambda control: control.notes.update(loop=control.notes), UsageError, "nested up to"),
        (lambda control: True, UsageError, r"control\.stop\(\)"),
    ],
)
def test_a_callback_that_fails_loses_no_iteration(trainer, callback, error, message):
    with pytest.raises(error, match=message), trainer(Counter, callback=callback) as training:
        training.fit(iterations=3)
    assert checkpoints("run-0") == [1]
    with Trainer.resume("run-0", callback=lambda control: None) as training:
        assert training.train()["iteration"] == len(metric_lines("run-0")) == 2


def test_a_resume_that_cannot_find_its_callback_says_so(trainer):
    trainer(callback=lambda control: None).close()
    record = json.loads(Path("run-0/run.json").read_text())
    record["callback"] = record["callback"].replace("unnamed-", "unnamed-elsewhere")
    Path("run-0/run.json").write_text(json.dumps(record))
    with pytest.raises(UsageError, match="was defined in the script"):
        Trainer.resume("run-0")


def test_init_starts_from_another_agent_with_its_network_and_statistics(trainer):
    source = trainer("pendulum", {"memory": "gru", "memory_size": 5, "frames": 2})
    source.fit(iterations=3)
    with Trainer("pg", "Pendulum-v1", {"lr": 1e-5}, init="run-0", out="new") as new:
        assert (new.config["memory"], new.config["hidden"], new.result["steps"]) == ("gru", [16], 0)
        wanted = source.agent.value([0.6, 0.8, 3])
        assert new.agent.value([0.6, 0.8, 3]) == wanted
    source.close()
    shutil.rmtree("run-0")
    with Trainer.resume("new") as new:
        assert new.agent.value([0.6, 0.8, 3]) == wanted


@pytest.mark.slow
def test_init_keeps_the_skill_and_refuses_an_agent_that_does_not_fit(trainer):
    source = trainer(Recall, {"memory": "lstm", "lr": 0.01, "epochs": 4})
    source.fit(8000)
    assert trainer(Recall, init=source.agent).fit(iterations=5)["return_mean"] > 0.9
    with pytest.raises(UsageError, match="does not fit"):
        trainer("cartpole", init="run-0")
    with pytest.raises(UsageError, match=r"has `hidden` = \[16\]"):
        trainer(Recall, {"hidden": [8]}, init="run-0")
    with pytest.raises(UsageError, match="script"):
        trainer(Recall, init="random")
    assert sorted(path.name for path in Path().glob("run-*")) == ["run-0", "run-1"]
    assert randori.load("run-1").memory_size == source.agent.memory_size


def test_text_in_another_encoding_is_refused_unless_it_is_a_comment():
    Path("a.toml").write_bytes("# café\n[[stages]]\nenv_args.town = 'Bath'".encode("cp1252"))
    assert read_config("a.toml") == {"stages": [{"env_args": {"town": "Bath"}}]}
    Path("a.toml").write_bytes("[[stages]]\nenv_args.town = 'Besançon'".encode("cp1252"))
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        read_config("a.toml")


class Sized(Dial):
    def __init__(self, bonus=0):
        self.bonus = bonus

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + self.bonus, *rest


@pytest.mark.slow
def test_arguments_that_the_setter_does_not_name_rebuild_the_environment(trainer):
    stages = [{"until_steps": 1, "env_args": {"pay": 2}}, {"env_args": {"bonus": 100}}]
    config = {"stages": stages, "eval_steps": 1, "eval_env_args": {"pay": 5}}
    with trainer(Sized, config) as training:
        assert [training.train()["return_mean"] for _ in range(2)] == [20, 1020]
    with Trainer.resume("run-0") as training:
        result = training.train()
    assert (result["return_mean"], result["evaluation"]["return_mean"]) == (1020, 1050)


@pytest.mark.parametrize(
    ("env", "stage", "message"),
    [
        (Sized, {"env_args": {"pay": 1, "bonsu": 1}}, "Did you mean 'bonus'"),
        (Counter(), {"env_args": {"length": 5}}, "already built"),
        (Counter(), {"envs": 3}, "`envs` cannot change"),
        (Counter, {"eval_steps": 1, "eval_env_args": {"size": 1}}, "Evaluation: Unknown"),
        (Counter, {"batch": 10**9}, "GiB"),
    ],
)
def test_what_a_later_stage_needs_is_tried_at_the_start(trainer, env, stage, message):
    with pytest.raises(UsageError, match=f"Stage 2: .*{message}"):
        trainer(env, {"stages": [{"until_steps": 5}, stage]})


def test_a_callback_can_save_and_a_resume_can_remove_it(trainer):
    with trainer(callback=lambda control: control.save()) as training:
        assert [training.train() and checkpoints("run-0") for _ in range(2)] == [[1], [1, 2]]
    with Trainer.resume("run-0", callback="none") as training:
        training.train()
        assert checkpoints("run-0") == [1, 2]


def test_init_keeps_the_std_unless_it_is_given(trainer):
    source = trainer("pendulum", {"initial_std": 0.5}).agent
    agents = [trainer("pendulum", own, init=source).agent for own in ({}, {"initial_std": 0.1})]
    spreads = [np.exp(each.state()["weights"]["head.log_stds"].item()) for each in agents]
    assert spreads == pytest.approx([0.5, 0.1])
