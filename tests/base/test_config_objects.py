"""Dataclass and pydantic arguments of an environment."""

import dataclasses
import enum
import json
from pathlib import Path

import gymnasium
import numpy as np
import pydantic
import pytest
from helpers import as_json

import randori


class Season(enum.Enum):
    WINTER, SUMMER = 1, 2


class Tariff(pydantic.BaseModel):
    price: float = pydantic.Field(1.0, gt=0)
    password: str = ""


@dataclasses.dataclass(frozen=True)
class Config:
    days: int = 1
    hours: tuple[int, ...] = (1,)
    season: Season = Season.WINTER
    tariff: Tariff = dataclasses.field(default_factory=Tariff)


class Site(gymnasium.Env):
    """Its return is days * price * season."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, config: Config | None = None, extra=None):
        self.config, self.extra = config or Config(), extra or {}
        assert type(self.config.hours) is tuple

    def reset(self, *, seed=None, options=None):
        self.day = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.day += 1
        reward = self.config.tariff.price * self.config.season.value + self.extra.get("tip", 0)
        return np.zeros(1, np.float32), reward, self.day == self.config.days, False, {}


def unannotated(config):
    return Site(config)


GIVEN = Config(2, (3, 4), Season.SUMMER, Tariff(price=5))


@pytest.mark.parametrize("env", [Site, unannotated])
def test_a_config_is_recorded_resumed_and_set_by_field(env, trainer):
    with trainer(env, env_args={"config": GIVEN}, out="a") as first:
        assert first.train()["return_mean"] == 20
    with randori.Trainer.resume("a") as resumed:
        assert resumed.train()["return_mean"] == 20
    assert randori.evaluate(env, "a", episodes=1).return_mean == 20
    changed = randori.evaluate(env, "a", episodes=1, env_args={"config.tariff.price": 1})
    assert changed.return_mean == 4
    assert json.loads(Path("a/run.json").read_text())["task"] == 0


def test_fields_of_a_dataclass_and_of_a_dict_are_set_by_flags():
    flags = "--env-arg config.days=7 --env-arg config.hours=[1,2] --env-arg extra.tip=1"
    assert as_json(f"eval {__file__}:Site random {flags}")["results"][0]["return_mean"] == 14


@pytest.mark.parametrize("change", [{"config.days": 3}, {"config": {"days": 3}}])
def test_a_stage_and_an_evaluation_change_a_field_and_keep_the_rest(change, trainer):
    config = {"stages": [{"until_steps": 1}, {"env_args": change}], "eval_steps": 1}
    config["eval_env_args"] = {"config.season": 1}
    result = trainer(Site, config, env_args={"config": GIVEN}).fit(iterations=2)
    assert (result["return_mean"], result["evaluation"]["return_mean"]) == (30, 15)


def test_a_secret_field_is_not_stored(trainer):
    config = Config(tariff=Tariff(password="hunter2hunter2"))
    trainer(Site, env_args={"config": config}, out="a").fit(iterations=1)
    assert not any(b"hunter2" in f.read_bytes() for f in Path("a").rglob("*") if f.is_file())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"config.dayz": 1}, "Did you mean 'days'"),
        ({"config.days": "many"}, "`config.days` cannot be 'many'"),
        ({"config.tariff.price": -1}, "config.tariff.price"),
    ],
)
def test_a_bad_field_is_named(arguments, words):
    with pytest.raises(randori.UsageError, match=words):
        randori.evaluate(Site, "random", env_args=arguments)
