"""What every algorithm, and the league, promises."""

import functools
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from contract import elsewhere, moments
from contract.cases import CASES, ITERATIONS, assert_finite
from helpers import as_json, assert_same_run, checkpoints, flat_weights, metric_lines

import randori

each_case = pytest.mark.parametrize("name", CASES)
shared = pytest.mark.xdist_group("contract")


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    """Gives a case's short run, which is made once and must not be changed."""

    @functools.cache
    def run_of(name):
        return trained(name, tmp_path_factory.mktemp(name) / "run")

    return run_of


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """Each case's run, as kill -9 left it in the middle of saving its fourth iteration."""
    folder, failures = tmp_path_factory.mktemp("killed"), {}
    with elsewhere.process_without_ray(folder) as call:
        for name in CASES:
            try:
                call(elsewhere.train_into_a_save, name, folder / name, 4)
            except Exception as error:  # It fails that case alone.
                failures[name] = error

    def run_of(name):
        if name in failures:
            raise failures[name]
        return folder / name

    return run_of


def trained(name, out, iterations=ITERATIONS, config=None, **options):
    with CASES[name].short.begin(out, config, **options) as trainer:
        assert trainer.fit(iterations=iterations)["iteration"] == iterations
    return trainer.run


def finished(run, iterations=ITERATIONS):
    with randori.Trainer.resume(run) as trainer:
        trainer.fit(iterations=iterations)
    return trainer.run


@pytest.mark.slow
def test_every_algorithm_and_the_league_has_a_case():
    listed = {each["name"] for each in as_json("list")["algorithms"]} - {"FILE.py:NAME"}
    for recipes in zip(*((case.short, case.task.recipe) for case in CASES.values()), strict=True):
        assert {recipe.algorithm for recipe in recipes if not recipe.league} == listed
        assert any(recipe.league for recipe in recipes)


@pytest.mark.slow
@each_case
def test_it_learns_a_small_task(name):
    task, results = CASES[name].task, []

    def score(agent):
        options = {"episodes": 200, "greedy": True, "opponent": task.against}
        options["env_args"] = task.recipe.env_args
        return randori.evaluate(task.recipe.env, moments.bare(agent), **options).return_mean

    with task.recipe.begin("run") as trainer:
        before = score(trainer.agent)
        trainer.fit(task.steps, progress=results.append)
    assert before < task.floor < score(randori.load("run"))
    assert_finite(results)


@pytest.mark.slow
@shared
@each_case
def test_its_metrics_and_weights_are_finite(name, short):
    lines = metric_lines(short(name))
    assert [line["iteration"] for line in lines] == list(range(1, ITERATIONS + 1))
    common = "run steps episodes seconds steps_per_second return_mean length_mean healthy_workers"
    assert all(line.keys() >= set(common.split()) for line in lines)
    assert_finite(lines)
    assert np.isfinite(flat_weights(randori.load(short(name)))).all()


@pytest.mark.slow
@shared
@each_case
def test_the_same_seed_gives_the_same_weights_and_another_does_not(name, short):
    recipe = CASES[name].short
    with recipe.begin("same") as same, recipe.begin("other", seed=1) as other:
        for _ in range(ITERATIONS):  # In turn, so that any state that they share would show.
            same.train()
            other.train()
    assert_same_run(short(name), "same")
    assert not np.array_equal(*(flat_weights(randori.load(run)) for run in ("same", "other")))


@pytest.mark.slow
@shared
@each_case
def test_a_split_run_equals_an_unbroken_one(name, short):
    trained(name, "split", 1)
    Path("split.csv").unlink(missing_ok=True)
    shutil.move("split", "moved")
    for iterations in (3, 4, ITERATIONS):
        finished("moved", iterations)
    assert_same_run(short(name), "moved")


@pytest.mark.slow
@shared
@each_case
def test_it_survives_kill_9_as_if_nothing_had_happened(name, short, killed):
    run = killed(name)
    assert (checkpoints(run)[-1], len(metric_lines(run))) == (3, 4)
    assert_same_run(short(name), finished(run))
    assert not any(run.rglob("*.partial"))
    for member in short(name).glob("members/*/agent.safetensors"):
        assert member.read_bytes() == (run / member.relative_to(short(name))).read_bytes()


@pytest.mark.slow
@shared
@each_case
def test_its_agent_loads_without_ray_and_acts_as_it_did_in_training(name, short, without_ray):
    episodes = moments.episodes_of(CASES[name].short)
    with CASES[name].short.begin("run") as trainer:
        untrained = moments.answers(trainer.agent, episodes)
        trainer.fit(iterations=ITERATIONS)
        expected = moments.answers(trainer.agent, episodes)
    assert without_ray(elsewhere.answers, short(name), episodes) == expected != untrained


@pytest.mark.slow
@shared
@each_case
def test_its_agent_is_evaluated_without_ray(name, short, without_ray):
    found = without_ray(elsewhere.returns, short(name), CASES[name].short)
    assert found == elsewhere.returns(short(name), CASES[name].short)
    assert (len(found), np.isfinite(found).all()) == (4, True)


@pytest.mark.slow
@shared
@each_case
def test_its_agent_is_served_without_ray(name, short, without_ray):
    episodes = moments.episodes_of(CASES[name].short)
    found = without_ray(elsewhere.served_answers, short(name), episodes)
    moments.assert_alike(found, moments.answers(randori.load(short(name)), episodes), ["action"])


@pytest.mark.slow
@shared
@each_case
def test_its_agent_is_exported_without_ray_and_onnx_plays_as_it_does(name, short, without_ray):
    file, episodes = Path("agent.onnx").absolute(), moments.episodes_of(CASES[name].short)
    about = without_ray(randori.export, short(name), file)
    onnx.checker.check_model(file, full_check=True)
    session, found = onnxruntime.InferenceSession(file), []
    ports, names = about["inputs"], [port["name"] for port in about["outputs"]]
    for episode in episodes:
        memory = {p["name"]: np.zeros(p["shape"][1:]) for p in ports if p["name"] == "memory"}
        for moment in episode:
            feed = {p["name"]: np.array([(moment | memory)[p["name"]]], p["type"]) for p in ports}
            outputs = (each[0].tolist() for each in session.run(names, feed))
            found.append(dict(zip(names, outputs, strict=True)))
            memory = {"memory": found[-1].get("next_memory")}
    agent = randori.load(short(name))
    assert about["bare_policy"] == (moments.bare(agent) is not agent)
    keys = ["action", "probabilities", "value"]
    moments.assert_alike(found, moments.answers(moments.bare(agent), episodes), keys)
