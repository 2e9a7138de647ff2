"""Every algorithm, and the league, runs with two workers."""

import numpy as np
import pytest
from contract.cases import CASES, ITERATIONS, assert_finite
from helpers import flat_weights

import randori

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.usefixtures("nodes")]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_it_runs_with_two_workers_and_goes_on_with_none(name):
    recipe, results = CASES[name].short, []
    with recipe.begin("run", workers=2) as trainer:
        before = flat_weights(trainer.agent)
        last = trainer.fit(iterations=ITERATIONS, progress=results.append)
    assert not np.array_equal(before, flat_weights(randori.load("run")))
    assert_finite(results)
    if recipe.demonstration:  # Its workers only extract the frames, and so change nothing.
        with recipe.begin("alone") as alone:
            alone.fit(iterations=ITERATIONS)
        assert np.array_equal(*(flat_weights(randori.load(run)) for run in ("run", "alone")))
    else:
        assert (last["healthy_workers"], last["worker_restarts"]) == (2, 0)
    with randori.Trainer.resume("run", workers=0) as resumed:
        assert resumed.fit(iterations=ITERATIONS + 2)["steps"] > last["steps"]
