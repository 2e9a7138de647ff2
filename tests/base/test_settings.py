import pytest

from randori import UsageError
from randori.algorithms.ppo import PPOSettings


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gama": 0.9}, "Did you mean 'gamma'"),
        ({"LR": 0.1}, "Did you mean 'lr'"),
        ({"gamma": 1.5}, "`gamma` cannot be 1.5.*less than or equal to 1"),
        ({"lr": 0}, "`lr`.*greater than 0"),
        ({"lr": [1e-3, 0]}, "`lr`.*greater than 0"),
        ({"lr": float("nan")}, "`lr`.*finite"),
        ({"lr": []}, "`lr`.*at least 1"),
        ({"entropy_bonus": "0,01"}, "`entropy_bonus`.*number"),
        ({"envs": True}, "`envs`.*number"),
        ({"envs": 2.5}, "`envs`.*integer"),
        ({"hidden": [64, 10**6]}, "`hidden`.*4096"),
        ({"activation": "swish"}, "'tanh', 'relu'"),
        ({"device": "cpu"}, "device="),
    ],
)
def test_a_bad_setting_is_named_with_what_would_do(values, message):
    with pytest.raises(UsageError, match=message):
        PPOSettings.parse(values)


def test_settings_are_taken_as_people_write_them():
    settings = PPOSettings.parse({"budget": 1e6, "hidden": "32, 16", "max_grad_norm": "none"})
    assert (settings.budget, settings.hidden, settings.max_grad_norm) == (10**6, (32, 16), None)


def test_the_plain_form_reads_back_the_same():
    settings = PPOSettings.parse({"lr": 1e-4, "hidden": 8, "clip": [0.2, 0.1]})
    plain = settings.plain()
    assert (plain["lr"], plain["hidden"], plain["clip"]) == (1e-4, [8], [0.2, 0.1])
    assert PPOSettings.parse(plain) == settings
