"""Numbers and names of settings, as people type them."""

import pytest
from helpers import run

from randori import UsageError
from randori.algorithms.muzero.settings import MuZeroSettings
from randori.algorithms.ppo import PPOSettings
from randori.algorithms.qmix import QMIXSettings
from randori.cli.options import settings
from randori.cli.parsing import count, pairs
from randori.evaluation.analysis import read_lines
from randori.registry.player_sets import select


def parsed(text, kind=PPOSettings):
    return kind.parse(settings(None, [text]))


@pytest.mark.parametrize("number", ["100.000", "1,000", "1.000.000"])
def test_a_flag_refuses_a_mark_for_thousands(number):
    done = run(f"train ppo corridor --steps {number}")
    assert done.exit_code == 2
    assert "ambiguous" in done.stderr


def test_a_flag_takes_whole_numbers_that_can_be_read_in_one_way():
    assert [count(text) for text in ("1_000", "1e3", "1000.0", "1.000e3")] == [1000] * 4


@pytest.mark.parametrize(
    "text",
    [
        *("budget=1.000", "budget=1,000", "hidden=[64, 1.000]", "hidden=64,1.000"),
        *("hidden=1,024", "hidden=512,2,048", "hidden=1,536", "hidden=[1,024]"),
        *("lr=0,001", "lr=2,5e-4", "clip=0,2"),
    ],
)
def test_a_setting_that_can_be_read_in_two_ways_is_refused(text):
    with pytest.raises(UsageError, match="ambiguous"):
        parsed(text)


def test_an_ambiguous_number_in_a_config_file_is_refused(tmp_path):
    (file := tmp_path / "config.toml").write_text("gamma = 1.000\nbudget = 100.000")
    with pytest.raises(UsageError, match=r"`budget`.*ambiguous"):
        PPOSettings.parse(settings(file, None))


@pytest.mark.parametrize("text", ["10.000", "1,000", "12,500", "1.000.000", "2,500,000"])
def test_an_env_arg_with_a_mark_for_thousands_is_refused(text):
    with pytest.raises(UsageError, match="ambiguous"):
        pairs([f"n={text}"], "--env-arg")
    assert pairs([f'n="{text}"'], "--env-arg") == {"n": text}


@pytest.mark.parametrize("value", [9.807, "192.168.100.200", "10.0.0.1", "1.100.200", "3,4"])
def test_an_env_arg_may_be_a_decimal_an_address_or_a_version(value):
    assert pairs([f"n={value}"], "--env-arg") == {"n": value}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("lr=1e-3,1e-4", (1e-3, 1e-4)),
        ("lr=0.1, 0.01", (0.1, 0.01)),
        ("entropy_bonus=0.01,0", (0.01, 0)),
        ("hidden=64,128", (64, 128)),
        ("hidden=[8,128]", (8, 128)),
        ("gamma=1.000", 1),
    ],
)
def test_a_setting_that_can_be_read_in_one_way_is_taken(text, value):
    assert getattr(parsed(text), text.partition("=")[0]) == value


@pytest.mark.parametrize(
    ("kind", "name", "advice"),
    [
        (PPOSettings, "batch_size", "'minibatch'"),
        (PPOSettings, "n_steps", "'rollout'"),
        (PPOSettings, "ent_coef", "'entropy_bonus'"),
        (PPOSettings, "target_kl", "'max_kl'"),
        (PPOSettings, "learning_rate", "'lr'"),
        (PPOSettings, "train_batch_size", "'batch'"),
        (PPOSettings, "lambda_", "'gae_lambda'"),
        (QMIXSettings, "lambda_", "'trace_lambda'"),
        (QMIXSettings, "target_kl", "none like it"),
        (PPOSettings, "num_env_runners", "workers="),
        (MuZeroSettings, "support_size", r"'bins'.*2 \* support_size"),
        (MuZeroSettings, "PER_alpha", "'priority_power'"),
        (PPOSettings, "gama", "'gamma'"),
    ],
)
def test_another_librarys_name_leads_to_the_setting(kind, name, advice):
    with pytest.raises(UsageError, match=advice):
        parsed(f"{name}=1", kind)


@pytest.mark.parametrize("text", ['players = [""]', 'players = "random"\nopponent = ""'])
def test_an_empty_name_in_a_job_does_not_stand_for_its_folder(text, tmp_path):
    (job := tmp_path / "job.toml").write_text(text)
    with pytest.raises(UsageError, match="name is empty"):
        select([str(job)])


def test_positions_may_be_separated_as_moves_in_records_are():
    lines = read_lines('3 3 4\n3,3,4\n[3, 3, 4]\n"3;3;4",,\n3-3-4 # A note.\n-\n[]')
    assert list(lines.values()) == [["3", "3", "4"]] * 5 + [[], []]
    with pytest.raises(UsageError, match="Line 2: '03' may be one action or several"):
        read_lines("0\n03")
