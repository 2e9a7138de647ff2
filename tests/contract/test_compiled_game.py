"""What a user's `CompiledGame` promises, with dice, random starts, extra turns and three seats."""

import pytest
from contract.cases import CASES, Recipe
from helpers import assert_same_run

import randori


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pg", "alphazero", "muzero"])
def test_a_run_that_is_split_is_the_same_run(name):
    recipe = Recipe(name, "fake_compiled_games:Bank", CASES[name].short.config, {"max_start": 5})
    for out, iterations in (("whole", 4), ("split", 2)):
        with recipe.begin(out) as trainer:
            trainer.fit(iterations=iterations)
    with randori.Trainer.resume("split") as trainer:
        assert trainer.fit(iterations=4)["updates"]
    assert_same_run("whole", "split")
