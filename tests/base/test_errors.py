"""Errors name flags on the command line, and arguments in Python."""

import pickle

import pytest
import typer

from randori.base.errors import UsageError, brief, error_context
from randori.cli.output import working


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("Pass --env-arg.", "Pass `env_args=`."),
        ("A cluster's --address, or --workers 2.", "A cluster's `address=`, or `workers=2`."),
        ("Pass --trust-code to run it.", "Pass `trust_code=True` to run it."),
        ("Give --set draw=0.5.", "Give `config={'draw': 0.5}`."),
        ("Use `--set her=true`.", "Use `config={'her': True}`."),
        ('As in --set "teams=[[0, 1]]", say.', "As in `config={'teams': [[0, 1]]}`, say."),
    ],
)
def test_python_shows_arguments_in_place_of_flags(written, shown):
    assert str(UsageError(written)) == shown


@pytest.mark.parametrize(
    "message",
    [
        "Change --host or --limit.",
        "Run `randori eval --opponent random`.",
        "There is no runs/--out, --out/a or --data.csv.",
        f"Unknown player {brief('sim --seed 3')}.",
        f"Unknown player {brief('sim --seed 3 ' * 20)}.",
    ],
)
def test_commands_paths_and_quoted_values_are_not_rewritten(message):
    assert str(UsageError(message)) == message


def test_the_command_line_shows_flags_in_a_pickled_and_wrapped_error(capfd):
    sent = pickle.dumps(UsageError("Give --opponent."))
    with pytest.raises(typer.Exit), working(), error_context("a"):
        raise pickle.loads(sent)
    assert capfd.readouterr().err == "Error: a: Give --opponent.\n"
    assert str(pickle.loads(sent)) == "Give `opponent=`."
