import dataclasses
from pathlib import Path

import numpy as np
import pytest

from randori import UsageError
from randori.base import arguments
from randori.base.secrets import MASK, masked


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ({"api_key": "hunter2"}, {"api_key": MASK}),
        ({"api_key_prod": "hunter2"}, {"api_key_prod": MASK}),
        ({"token": {"value": "hunter2"}}, {"token": {"value": MASK}}),
        ({"headers": [["X-Api-Key", "k"]]}, {"headers": [["X-Api-Key", MASK]]}),
        ({"dbPassword": 1234}, {"dbPassword": MASK}),
        ({"headers": {"X-Api-Key": "k"}}, {"headers": {"X-Api-Key": MASK}}),
        ({"credentials": {"user": "ann"}}, {"credentials": {"user": MASK}}),
        ({"vendor_key": "a1b2c3d4e5f6g7"}, {"vendor_key": MASK}),
        ({"db": "postgres://ann:p@ss/w@host:5432/x"}, {"db": f"postgres://ann:{MASK}@host:5432/x"}),
        ({"url": "http://h/a?n=1&token=abcd&b=2"}, {"url": f"http://h/a?n=1&token={MASK}&b=2"}),
        ({"dsn": "Server=h;Password=abc;Port=1"}, {"dsn": f"Server=h;Password={MASK};Port=1"}),
        ({"note": "sk-" + "a1" * 12}, {"note": MASK}),
        ({"config": '{"api_key":"abc"}'}, {"config": f'{{"api_key":"{MASK}"}}'}),
        ({"run": "sim --password abc --fast"}, {"run": f"sim --password {MASK} --fast"}),
        ({"run": ["sim", "--api-key", "abc", "x"]}, {"run": ["sim", "--api-key", MASK, "x"]}),
        ({"header": "X-Api-Key: abc"}, {"header": f"X-Api-Key: {MASK}"}),
        ({"dsn": "host=h password = abc"}, {"dsn": f"host=h password = {MASK}"}),
        ({"dsn": "Pwd={a;b};Port=1"}, {"dsn": f"Pwd={MASK};Port=1"}),
        ({"secrets": {"db": "abcd"}}, {"secrets": {"db": MASK}}),
        ({"vendor_key": "qXzRtvKWmbPLs"}, {"vendor_key": MASK}),
    ],
)
def test_secrets_are_masked_by_their_name_or_their_form(given, stored):
    assert arguments.store(given) == stored == masked(stored)
    assert arguments.missing(stored) == list(given)


def test_ordinary_arguments_are_kept_whole():
    given = {
        "max_tokens": 4096,
        "token": "X",
        "obs_key": "observation",
        "password_file": "/etc/simulator",
        "url": "http://host:8080/users/@ann",
        "api_key": "env:KEY",
        "compass": "north",
        "allow_pass": True,
        "size": (3, 4),
        "n_cookies": 5,
        "reward_pass": -1,
        "eos_token": 128_001,
        "image_key": "camera_0_rgb_image",
        "sort_key": "closingPriceUsd",
        "data": "hf_daily_prices_2020_to_2024.csv",
        "model": "sk-learn-random-forest-v2",
        "repository": "ssh://continuous-integration@host/x",
        "run": ["sim", "--no-auth", "--fast"],
        "command": "sim --no-auth --fast",
    }
    assert arguments.recall(arguments.store(given)) == given


def test_a_reference_is_looked_up_at_any_depth(monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    shared = [1]
    found = arguments.resolve({"a": {"b": ["env:KEY"]}, "shared": shared})
    assert found["a"] == {"b": ["hunter2"]}
    assert found["shared"] is shared
    with pytest.raises(UsageError, match="UNSET_VARIABLE is not set"):
        arguments.resolve({"a": "env:UNSET_VARIABLE"})


@dataclasses.dataclass
class Config:
    days: int
    prices: np.ndarray
    folder: Path = Path("data")
    api_key: str = "hunter2"


def test_objects_are_told_apart_by_their_content():
    def stored(days, last):
        return arguments.store({"config": Config(days, np.append(np.zeros(5000), last))})

    assert arguments.same_task(stored(7, 0), stored(7, 0))
    assert not arguments.same_task(stored(7, 0), stored(8, 0))
    assert not arguments.same_task(stored(7, 0), stored(7, 1))
    text = arguments.shown(stored(7, 0))["config"]
    assert text.startswith("Config(days=7")
    assert "hunter2" not in text


def test_another_secret_is_the_same_task(monkeypatch):
    monkeypatch.setenv("DB", "postgres://ann:new@host/x")
    old = arguments.store({"token": "first", "db": "postgres://ann:old@host/x"})
    assert arguments.same_task(old, {"token": "env:UNSET_VARIABLE", "db": "env:DB"})
    assert not arguments.same_task(*(arguments.store({"cookies": n}) for n in (5, 50)))
    assert not arguments.same_task(old, {"token": MASK, "db": "postgres://ann:old@other/x"})
