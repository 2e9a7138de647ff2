"""A setting that the user gives either has an effect or is refused."""

import re

import pytest
from fake_user_code import Whole

from randori import Trainer, UsageError
from randori.league.settings import in_league
from randori.registry.algorithms import ALGORITHMS

SMALL = {"envs": 2, "rollout": 8, "tensorboard": False}
LATER = [{"until_steps": 16}, {"magnet_weight": 0.1}]


def begin(folder, algorithm, env, config, **options):
    return Trainer(algorithm, env, SMALL | config, out=folder / "run", **options)


@pytest.mark.parametrize(
    ("algorithm", "env", "config", "needs"),
    [
        ("ppo", "corridor", {"memory_size": 64}, "`memory`"),  # Its default is a choice too.
        ("pg", "corridor", {"sequence": 8}, "`memory`"),
        ("ppo", "corridor", {"teacher_weight": 0.5}, "`teacher`"),
        ("impala", "corridor", {"magnet_lag": 10}, "`magnet_weight`"),
        ("ppo", "corridor", {"imitation_weight": 2}, "serve --learn"),
        ("ppo", "corridor", {"initial_std": 0.1}, "continuous actions"),
        ("ppo", "corridor", {"greyscale": True}, "images"),
        ("ppo", "corridor", {"eval_episodes": 3}, "`eval_steps`"),
        ("ppo", "corridor", {"eval_env_args.length": 3}, "`eval_steps`"),
        ("impala", "corridor", {"queue": 4}, "workers="),
        ("ppo", "corridor", {"track_checkpoints": True}, "track="),
        ("ppo", "corridor", {"hidden": [8], "network": Whole}, "without `network`"),
        ("ppo", "corridor", {"keep_records": 5}, "metrics="),
        ("ppo", "corridor", {"lr": 0.1, "stages": [{"lr": 0.2}]}, "`stages`"),
        ("ppo", "corridor", {"stages": [{"until_steps": 16}, {"memory_size": 64}]}, "Stage 2"),
        ("muzero", "corridor", {"noise_share": 0.5}, "`search` = puct"),
        ("muzero", "corridor", {"channels": 8}, "`architecture` = resnet"),
        ("muzero", "corridor", {"q_weight": 1, "search": "puct"}, "gumbel"),
        ("qmix", "two-step", {"mixer_size": 8, "mixer": "vdn"}, "`mixer` = qmix"),
        ("mbmpo", "pendulum", {"inner_lr": 0.1, "inner_steps": 0}, "`inner_steps`"),
        ("bc", "corridor", {"patience": 2, "teacher": "random"}, "data="),
    ],
)
def test_a_setting_with_no_effect_is_refused_with_what_it_needs(
    tmp_path, algorithm, env, config, needs
):
    with pytest.raises(UsageError, match="would have no effect") as refusal:
        begin(tmp_path, algorithm, env, config)
    assert needs in str(refusal.value)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "config",
    [
        {"memory": "gru", "memory_size": 8, "sequence": 4},
        {"teacher_weight": 0, "queue": None, "eval_opponent": None},
        {"magnet_lag": 10, "stages": LATER},
    ],
)
def test_a_setting_that_acts_now_or_later_or_is_off_is_taken(tmp_path, config):
    with begin(tmp_path, "ppo", "corridor", config) as trainer:
        assert trainer.config | config == trainer.config


def test_a_lineage_is_held_to_its_own_settings(tmp_path):
    lineages = {"main": {"magnet_weight": 0.1}, "main_exploiter": {}}
    config = {"lineages": lineages, "magnet_lag": 10, "magnet_weight": 0}
    with pytest.raises(UsageError, match=r"main_exploiter.*`magnet_lag` would have no effect"):
        begin(
            tmp_path, "ppo", "rps", config | {"lineages.main_exploiter.magnet_lag": 5}, league=True
        )
    with pytest.raises(UsageError, match="It needs `mutate`"):
        begin(tmp_path, "ppo", "rps", config | {"mutation_chance": 1}, league=True)
    begin(tmp_path, "ppo", "rps", config, league=True).close()


@pytest.mark.parametrize(
    ("algorithm", "env", "config", "league"),
    [
        ("impala", "cartpole", {}, False),
        ("muzero", "tictactoe", {"architecture": "resnet", "channels": 2}, False),
        ("bc", "corridor", {"teacher": "random"}, False),
        ("ppo", "rps", {}, True),
    ],
)
def test_a_whole_config_can_be_given_back(tmp_path, algorithm, env, config, league):
    with begin(tmp_path, algorithm, env, config, league=league) as first:
        whole = first.config
    with Trainer(algorithm, env, whole, out=tmp_path / "again", league=league) as second:
        assert second.config == whole
    Trainer.resume(first.run, whole).close()
    with pytest.raises(UsageError, match="`track_seconds` would have no effect"):
        Trainer(algorithm, env, whole | {"track_seconds": 1}, out=tmp_path / "x", league=league)


def test_a_resume_is_refused_only_what_it_changes(tmp_path):
    config = {"magnet_weight": 0.1, "magnet_lag": 10}
    with begin(tmp_path, "ppo", "corridor", config) as trainer:
        trainer.train()
    Trainer.resume(trainer.run, {"magnet_weight": 0}).close()
    Trainer.resume(trainer.run, {"magnet_lag": 10}).close()
    with pytest.raises(UsageError, match="`magnet_lag` would have no effect"):
        Trainer.resume(trainer.run, {"magnet_lag": 20})


def test_a_callback_is_judged_on_all_that_it_set(tmp_path):
    def steer(control):
        control.set(magnet_lag=10 * control.result["iteration"])
        control.set(magnet_weight=0.1 if control.result["iteration"] == 1 else 0)

    with begin(tmp_path, "ppo", "corridor", {}, callback=steer) as trainer:
        trainer.train()
        with pytest.raises(UsageError, match="`magnet_lag` would have no effect"):
            trainer.train()


def test_a_secret_is_refused_as_a_modules_argument(tmp_path):
    config = {"network": Whole, "network_args.api_key": "sk-4f9a8b7c6d5e4f3a"}
    with pytest.raises(UsageError, match="`network_args` holds a secret") as refusal:
        begin(tmp_path, "ppo", "corridor", config)
    assert "4f9a" not in str(refusal.value)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_conditions_name_real_settings(algorithm):
    every = {name for each in ALGORITHMS.values() for name in in_league(each.settings).model_fields}
    kind = in_league(ALGORITHMS[algorithm].settings)
    for condition in (each for base in kind.__mro__ for each in vars(base).get("conditions", ())):
        assert set(condition.names) <= kind.model_fields.keys()
        assert set(re.findall(r"`(\w+)`", condition.needs)) <= {*every, *ALGORITHMS, "reset_chance"}
